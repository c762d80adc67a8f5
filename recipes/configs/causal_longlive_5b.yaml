# LongLive 2.0's teacher-forcing settings: all weights of TI2V-5B, on 16-second multi-shot clips split over four GPUs.
# Its authors use one clip for each four GPUs.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml --num_processes 8 recipes/causal_forcing.py \
#       --config recipes/configs/causal_longlive_5b.yaml --data scenes/
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
full: true
height: 704
width: 1280
frames: 381  # 96 latent frames
block_frames: 8
min_blocks: 12  # lower it to train on shorter scenes, padded
encode_on_the_fly: true
sp_size: 4
shift: 5.0
steps: 600
lr: 0.00001
betas: [0.0, 0.999]
weight_decay: 0.0
max_grad_norm: 10.0
ema_decay: 0.99
ema_start: 100
error_recycling: true
error_memory_gb: 33.0  # 500 errors in each bucket take 32.7 GiB a process
solver_steps: 50
guidance: 3.0
window: 32
sink: 8
full_context: true  # as they train it: the window is for samples only
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
