# LongLive's streaming long tuning: a LoRA on that student, which learns from minute-long streams with a prompt switch.
# Its authors use a global batch of 64, a rank of 256 and Wan 2.1 14B as --teacher. As it stands this fits one GPU.
#   accelerate launch recipes/causal_forcing.py --config recipes/configs/causal_1.3b_long.yaml \
#       --init runs/student --data prompts.txt --output runs/long
stage: long
steps: 3000
full: false
height: 480
width: 832
frames: 81
stream_frames: 957  # 240 latent frames
block_frames: 3
window: 12
sink: 3
shift: 5.0
lr: 0.00001
critic_lr: 0.000002
betas: [0.0, 0.999]
max_grad_norm: 10.0
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
