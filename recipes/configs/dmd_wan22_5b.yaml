# A three-step text-to-video LoRA of TI2V-5B on one GPU. --data takes clips, or a text file of prompts.
# FastWan's authors use one clip for each GPU, on up to 64; --grad-accum raises this one's batch of 1.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan22_5b.yaml --data prompts.txt
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
frames: 121
height: 704
width: 1280
steps: 4000  # 800 updates of the student
export_every: 500  # motion tends to slow as training goes on, so keep earlier students
attention_backward: auto
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
