# A sparse-attention LoRA for the low-noise expert of Wan 2.2 Fun-Control. docs/models.md says how to download it.
#   accelerate launch recipes/wan22_moe_low_high_noise.py --config recipes/configs/wan22_fun_control_sparse.yaml \
#       --model fun-control --data clips.csv
experts: low
sparsity: 0.9
sparsity_ramp: 900
frames: 81
height: 480
width: 832
steps: 2000
sample_every: 1000
sample_steps: 15
eval_every: 500
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
