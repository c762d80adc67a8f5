# FSDP2 over several machines. Start it on each with its own --machine_rank and the first one's --main_process_ip;
# num_processes counts the GPUs of all machines. docs/launching.md has a Slurm script.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 2
num_processes: 16
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false  # every rank reads one block at a time, straight into its shard
