# A LoRA for LTX-2 (19B) on clips with sound, on one GPU. Add --start-image for image-to-video.
#   accelerate launch recipes/ltx2_lora.py --config recipes/configs/ltx2.yaml --data clips/
model: Lightricks/LTX-2
frames: 121
height: 512
width: 768
rank: 32
lr: 0.0001
steps: 2000
sample_every: 1000
sample_steps: 15
eval_every: 500
attention_backward: auto
verify: true
negative_prompt: >-
  blurry, washed out, noisy, blocky, frozen, flickering, warped bodies, distorted faces, on-screen text, watermark,
  muffled sound, hiss, crackle, clipping, robotic voice, sound out of sync
