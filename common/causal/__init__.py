"""Wan as a causal model: masked passes, the cache, rollouts, streaming and error recycling. See docs/causal.md."""
