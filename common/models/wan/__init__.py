"""Wan 2.1 and Wan 2.2."""

from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.encoder import Encoder
from reeltune.common.models.wan.sampling import Sampler
from reeltune.common.models.wan.spec import WanSpec, read_spec
from reeltune.common.models.wan.transformer import WanTransformer

__all__ = ["Encoder", "Sampler", "build", "read_spec"]


def build(spec: WanSpec, cfg: ModelConfig, component: str = "transformer") -> WanTransformer:
    """The model that `cfg` trains, checked but still without weights."""
    return lora.make_trainable(WanTransformer.skeleton(spec, component, cfg.attention), cfg)
