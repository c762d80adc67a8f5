# Causal Forcing++'s second stage: that teacher cut down to four steps by consistency distillation.
# Its authors' config has a global batch of 8.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml recipes/causal_forcing.py \
#       --config recipes/configs/causal_1.3b_consistency.yaml --init runs/teacher --output runs/few-step
stage: consistency
steps: 3000
full: true
height: 480
width: 832
frames: 81
block_frames: 3
shift: 5.0
lr: 0.000002
betas: [0.0, 0.999]
max_grad_norm: 10.0
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
