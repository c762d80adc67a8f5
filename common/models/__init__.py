"""Model families (Wan, HunyuanVideo, LTX-2, and any diffusers transformer), and their LoRA layers."""
