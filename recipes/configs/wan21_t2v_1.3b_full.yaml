# All weights of Wan 2.1 text-to-video 1.3B, on one GPU. A checkpoint takes about 21 GiB of disk.
#   accelerate launch recipes/wan_lora.py --config recipes/configs/wan21_t2v_1.3b_full.yaml --data clips/
model: Wan-AI/Wan2.1-T2V-1.3B-Diffusers
full: true
frames: 81
height: 480
width: 832
grad_accum: 4
lr: 0.00001
warmup_steps: 100
steps: 2000
sample_every: 500
save_every: 500
keep_checkpoints: 2
sample_steps: 15
eval_every: 500
verify: true
attention_backward: auto
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
