# Causal Forcing's third stage: the student's own rollouts matched to Wan 2.1 14B. Its authors use a batch of 64.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml recipes/causal_forcing.py \
#       --config recipes/configs/causal_1.3b_dmd.yaml --init runs/few-step --output runs/student
stage: dmd
steps: 1000
teacher: Wan-AI/Wan2.1-T2V-14B-Diffusers
critic_lr: 0.0000004
ema_decay: 0.99
ema_start: 200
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
