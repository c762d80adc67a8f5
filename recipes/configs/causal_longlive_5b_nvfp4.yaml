# LongLive 2.0's NVFP4 settings: all weights of TI2V-5B, on 64-second multi-shot clips. The FP4 matmuls are emulated,
# so this has NVFP4's numerics but not its speed; see docs/memory.md. At sp_size 4 a GPU needs about 78 GiB.
# Its authors use one clip for each four GPUs, and four such passes a step.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml --num_processes 8 recipes/causal_forcing.py \
#       --config recipes/configs/causal_longlive_5b_nvfp4.yaml --sp-size 8 --data scenes/
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
full: true
base_precision: nvfp4
height: 704
width: 1280
frames: 1533  # 384 latent frames
block_frames: 8
max_blocks_per_shot: 4
min_blocks: 48  # lower it to train on shorter scenes, padded
encode_on_the_fly: true
sp_size: 4
grad_accum: 4
shift: 5.0
steps: 600
lr: 0.00001
betas: [0.0, 0.999]
weight_decay: 0.0
max_grad_norm: 10.0
ema_decay: 0.99
ema_start: 100
error_recycling: true
error_memory_gb: 33.0  # 500 errors in each bucket take 32.7 GiB a process at sp_size 4
solver_steps: 50
guidance: 3.0
window: 24
sink: 8
full_context: true  # as they train it: the window is for samples only
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
