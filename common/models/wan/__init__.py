"""The Wan family: Wan 2.1 and Wan 2.2. This package implements `families.Family`."""

from reeltune.common.attention.sparse import SparseConfig
from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.encoder import Encoder
from reeltune.common.models.wan.sampling import Sampler
from reeltune.common.models.wan.spec import (
    EXPERTS,
    Expert,
    WanSpec,
    has_expert_loras,
    is_original_layout,
    loras_expert,
    read_spec,
    with_experts,
)
from reeltune.common.models.wan.transformer import WanTransformer

__all__ = [
    "EXPERTS",
    "Encoder",
    "Expert",
    "Sampler",
    "WanSpec",
    "WanTransformer",
    "build",
    "has_expert_loras",
    "is_original_layout",
    "loras_expert",
    "read_spec",
    "with_experts",
]


def build(spec: WanSpec, cfg: ModelConfig, component: str = "transformer") -> WanTransformer:
    """Build the transformer on the meta device, with the LoRA and the sparse attention that `cfg` asks for."""
    model = WanTransformer.meta_model(spec, component, cfg.attention)
    if isinstance(cfg, SparseConfig):
        cfg.check_sparsity()
        model.use_sparsity(cfg.sparsity)
        model.sparse_neighbours = cfg.sparse_neighbours
    if not spec.is_on_hub(component):
        model.add_optional_layers(model.files())
        model.check_files()
    return lora.make_trainable(model, cfg)
