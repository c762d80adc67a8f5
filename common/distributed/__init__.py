"""Running on several GPUs: processes, sequence parallelism, the watchdog, and DDP, FSDP and DeepSpeed."""
