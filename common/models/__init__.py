"""Model families, LoRA and weight files."""
