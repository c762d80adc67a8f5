"""Dense, sparse and block-causal attention."""

from reeltune.common.attention.dense import Attention, Backend, Dense, Grid, choose

__all__ = ["Attention", "Backend", "Dense", "Grid", "choose"]
