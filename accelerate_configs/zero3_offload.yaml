# DeepSpeed ZeRO-3 with the shards in host memory: the least GPU memory, and the slowest.
# The optimizer runs on the CPU: give it cores with --num_cpu_threads_per_process.
# Set --num_processes to your number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: DEEPSPEED
mixed_precision: bf16
num_machines: 1
num_processes: 2
deepspeed_config:
  zero_stage: 3
  offload_optimizer_device: cpu
  offload_param_device: cpu
  zero3_init_flag: false
  deepspeed_multinode_launcher: standard
