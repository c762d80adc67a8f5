"""Wan as a causal (autoregressive) model: multi-shot data, forcing, KV caches and streaming. See docs/causal.md."""
