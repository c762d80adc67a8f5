# A three-step LoRA of Wan 2.1 1.3B, each clip split over four GPUs. These are a FastVideo user's settings.
# On four GPUs their global batch is 8.
#   accelerate launch --config_file accelerate_configs/hsdp.yaml recipes/dmd_distill.py \
#       --config recipes/configs/dmd_wan_1.3b_sp4.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
frames: 61
height: 448
width: 832
rank: 32
lr: 0.0001
steps: 4000
shift: 8.0
grad_accum: 8
sp_size: 4
generator_every: 5
sigma_clamp: [0.02, 0.98]
guidance: 4.5  # 3.5 in FastVideo's convention
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
