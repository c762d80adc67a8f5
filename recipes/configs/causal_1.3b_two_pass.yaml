# In place of the third stage: a student of two passes a block, on Causal-rCM's schedule. The first block takes four
# steps and the others two, and the last step fills the cache. Its authors use a global batch of 64.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml recipes/causal_forcing.py \
#       --config recipes/configs/causal_1.3b_two_pass.yaml --init runs/few-step --output runs/two-pass
stage: dmd
steps: 2000
first_timesteps: [1000, 937.5, 833.3, 625]
timesteps: [1000, 625]
noisy_cache: true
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
