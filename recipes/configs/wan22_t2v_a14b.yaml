# A LoRA for each expert of Wan 2.2 text-to-video, on one 80 GB GPU.
#   accelerate launch recipes/wan22_moe_low_high_noise.py --config recipes/configs/wan22_t2v_a14b.yaml --data clips/
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
frames: 81
height: 480
width: 832
steps: 2000  # 1000 for each expert
sample_every: 1000
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
