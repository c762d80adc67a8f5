# A three-step text-to-video LoRA of TI2V-5B on one GPU. --data takes clips, or a text file of prompts.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan22_5b.yaml --data prompts.txt
model: Wan-AI/Wan2.2-TI2V-5B-Diffusers
frames: 121
height: 704
width: 1280
steps: 4000  # 800 updates of the student
export_every: 500  # motion tends to slow as training goes on, so keep earlier students
