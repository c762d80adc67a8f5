# HunyuanVideo text-to-video LoRA on one GPU of 48 GiB or more.
#   accelerate launch recipes/hunyuan_lora.py --config recipes/configs/hunyuan_t2v.yaml --data clips/
model: hunyuanvideo-community/HunyuanVideo
height: 480
width: 832
frames: 49
rank: 32
lr: 0.0001
steps: 2000
sample_every: 500
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
