"""Fitting a run into memory: activation checkpointing, offloading, the planner and CUDA graphs."""
