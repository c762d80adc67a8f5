# A three-step LoRA of Wan 2.1 14B on one 80 GB GPU. --data takes clips, or a text file of prompts.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan_14b.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-14B-Diffusers
frames: 61
height: 448
width: 832
steps: 4000  # 800 updates of the student
shift: 3.0  # as FastVideo distils this model
export_every: 500  # motion tends to slow as training goes on, so keep earlier students
