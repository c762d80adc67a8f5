"""Model families (Wan, HunyuanVideo, and any diffusers transformer), and the LoRA layers that are added to them."""
