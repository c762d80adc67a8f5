"""Fitting a run into memory: activation checkpointing, offloading, the memory planner and CUDA graphs."""
