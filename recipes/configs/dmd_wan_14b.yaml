# A three-step LoRA of Wan 2.1 14B on one 80 GB GPU. --data takes clips, or a text file of prompts.
# FastWan's authors use one clip for each GPU, on up to 64; --grad-accum raises this one's batch of 1.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan_14b.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
frames: 61
height: 448
width: 832
steps: 4000  # 800 updates of the student
shift: 3.0  # as FastVideo distils this model
export_every: 500  # motion tends to slow as training goes on, so keep earlier students
attention_backward: auto
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
