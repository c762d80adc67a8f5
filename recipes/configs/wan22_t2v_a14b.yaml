# A LoRA for each expert of Wan 2.2 text-to-video, on one 80 GB GPU.
#   accelerate launch recipes/wan22_moe_low_high_noise.py --config recipes/configs/wan22_t2v_a14b.yaml --data clips/
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
frames: 81
height: 480
width: 832
steps: 2000  # 1000 for each expert
sample_every: 1000
