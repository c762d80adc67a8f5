# A three-step LoRA of Wan 2.1 1.3B on one GPU. --data takes clips, or a text file of prompts.
# FastWan's authors use a global batch of 64; --grad-accum raises this one's 4.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan_1.3b.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
frames: 61
height: 448
width: 832
steps: 4000  # 800 updates of the student
grad_accum: 4
export_every: 500  # motion tends to slow as training goes on, so keep earlier students
attention_backward: auto
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
