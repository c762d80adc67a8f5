# Every GPU holds the whole model: the fastest choice while it fits. Set --num_processes to your number of GPUs.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
