"""Weights on disk: the Hub, weight files, key maps, LoRA formats and exports."""
