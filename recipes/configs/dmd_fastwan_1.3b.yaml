# FastWan's settings: all weights of Wan 2.1 1.3B, distilled to three steps with sparse attention. Its authors use a
# global batch of 64, on clips that Wan generated. For their 14B, pass that --model with --shift 3 --sparsity 0.9.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml recipes/dmd_distill.py \
#       --config recipes/configs/dmd_fastwan_1.3b.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
full: true
frames: 61
height: 448
width: 832
sparsity: 0.8
steps: 4000
lr: 0.000002
timesteps: [1000, 757, 522]
shift: 8.0
guidance: 4.5  # 3.5 in FastVideo's convention
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
