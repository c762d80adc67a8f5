# A LoRA for Wan 2.2 TI2V-5B as image-to-video, on one GPU. Each clip's first frame is its start image.
#   accelerate launch recipes/wan_lora.py --config recipes/configs/wan22_ti2v_5b_i2v.yaml --data clips/
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
start_image: true
frames: 121
height: 704
width: 1280
rank: 32
lr: 0.0001
steps: 2000
sample_every: 500
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
