# A LoRA for Wan 2.1 text-to-video 1.3B, on one GPU.
#   accelerate launch recipes/wan_lora.py --config recipes/configs/wan21_t2v_1.3b.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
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
