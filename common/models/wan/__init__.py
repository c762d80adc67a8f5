"""Wan 2.1 and Wan 2.2."""

from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.encoder import Encoder
from reeltune.common.models.wan.experts import EXPERTS, Expert, with_experts
from reeltune.common.models.wan.sampling import Sampler
from reeltune.common.models.wan.spec import WanSpec, read_spec
from reeltune.common.models.wan.transformer import WanTransformer
from reeltune.common.sparse import SparseConfig

__all__ = ["EXPERTS", "Encoder", "Expert", "Sampler", "WanSpec", "WanTransformer", "build", "read_spec", "with_experts"]


def build(spec: WanSpec, cfg: ModelConfig, component: str = "transformer") -> WanTransformer:
    """The model that `cfg` trains, checked but still without weights. If `cfg` has a sparsity, so has the model."""
    model = WanTransformer.skeleton(spec, component, cfg.attention)
    if not spec.hub_id:
        model.make_room(model.files())
    if not isinstance(cfg, SparseConfig):
        return lora.make_trainable(model, cfg)
    cfg.check_sparsity()
    if cfg.sparsity is not None:
        model.add_gates()
    lora.make_trainable(model, cfg)  # --init-lora may bring gates too
    model.use_sparsity(cfg.sparsity)
    return model
