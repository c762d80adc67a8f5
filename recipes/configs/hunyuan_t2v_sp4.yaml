# HunyuanVideo LoRA on clips of about five seconds, each split over four GPUs. These are a FastVideo user's settings.
#   accelerate launch --config_file accelerate_configs/fsdp2.yaml --num_processes 4 recipes/hunyuan_lora.py \
#       --config recipes/configs/hunyuan_t2v_sp4.yaml --data clips/
model: hunyuanvideo-community/HunyuanVideo
height: 480
width: 832
frames: 129  # a clip of 125 frames, or a still, trains at its own length
rank: 32
alpha: 32
sp_size: 4
grad_accum: 4
lr: 0.00008
train_guidance: 1.0
shift: 1.0  # FastVideo draws its noise levels unshifted
sample_every: 500
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
