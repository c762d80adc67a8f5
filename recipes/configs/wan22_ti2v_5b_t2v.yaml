# A LoRA for Wan 2.2 TI2V-5B as text-to-video, on one GPU. The model runs at 24 frames a second.
#   accelerate launch recipes/wan_lora.py --config recipes/configs/wan22_ti2v_5b_t2v.yaml --data clips/
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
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
