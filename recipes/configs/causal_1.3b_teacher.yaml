# Causal Forcing's first stage: Wan 2.1 1.3B as a causal teacher.
# Its authors' config has a global batch of 8.
# With these settings the window is as long as a clip. On the toy, such a teacher's streams drift beyond that length:
# see "Long streams" in docs/causal.md.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml recipes/causal_forcing.py \
#       --config recipes/configs/causal_1.3b_teacher.yaml --data clips/ --output runs/teacher
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
steps: 2000
full: true
height: 480
width: 832
frames: 81
block_frames: 3
shift: 5.0
lr: 0.000002
betas: [0.0, 0.999]
max_grad_norm: 10.0
sample_steps: 15
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
