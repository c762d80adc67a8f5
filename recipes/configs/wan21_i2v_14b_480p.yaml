# A LoRA for Wan 2.1 image-to-video at 480p, on one GPU. Each clip's first frame is its start image.
#   accelerate launch recipes/wan_lora.py --config recipes/configs/wan21_i2v_14b_480p.yaml --data clips/
model: Wan-AI/Wan2.1-I2V-14B-480P-Diffusers
frames: 81
height: 480
width: 832
rank: 32
lr: 0.0001
steps: 2000
sample_every: 1000
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
