# The older FSDP; prefer fsdp2.yaml. Set --num_processes to your number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: FSDP
mixed_precision: bf16
num_machines: 1
num_processes: 2
fsdp_config:
  fsdp_version: 1
  fsdp_sharding_strategy: FULL_SHARD
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_backward_prefetch: BACKWARD_PRE
  fsdp_use_orig_params: true
  fsdp_offload_params: false
  fsdp_cpu_ram_efficient_loading: false  # every rank reads one block at a time, straight into its shard
  fsdp_sync_module_states: false
