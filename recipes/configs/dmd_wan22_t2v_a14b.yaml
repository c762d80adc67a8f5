# A four-step LoRA for each expert of Wan 2.2 text-to-video, on one 80 GB GPU. The idle expert waits in host memory.
# These settings are ours, at a batch of 1; --grad-accum raises it.
#   accelerate launch recipes/dmd_distill.py --config recipes/configs/dmd_wan22_t2v_a14b.yaml --data clips/
model: Wan-AI/Wan2.2-T2V-A14B-Diffusers
frames: 61
height: 448
width: 832
steps: 8000  # about 800 updates of each of the student's experts
timesteps: [1000, 938, 833, 625]  # even steps at shift 5: two on each side of the boundary, 875
shift: 7.0  # half of the comparisons fall to each expert
guidance: 4.0
export_every: 1000  # motion tends to slow as training goes on, so keep earlier students
attention_backward: auto
verify: true
negative_prompt: >-
  blurry, out of focus, washed out, garish, blown highlights, noisy, blocky, frozen, motionless, flickering,
  warped bodies, malformed hands, extra limbs, distorted faces, on-screen text, watermark, cluttered
