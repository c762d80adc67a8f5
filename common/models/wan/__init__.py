"""The Wan family: Wan 2.1 and Wan 2.2. This package implements `families.Family`."""

from reeltune.common.attention.sparse import SparseConfig
from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.encoder import Encoder
from reeltune.common.models.wan.sampling import Sampler
from reeltune.common.models.wan.spec import EXPERTS, Expert, WanSpec, has_expert_loras, read_spec, with_experts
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
    "read_spec",
    "with_experts",
]


def build(spec: WanSpec, cfg: ModelConfig, component: str = "transformer") -> WanTransformer:
    """Build the transformer on the meta device, with the LoRA and the sparse attention that `cfg` asks for."""
    model = WanTransformer.meta_model(spec, component, cfg.attention)
    flags = cfg if isinstance(cfg, SparseConfig) else None
    if flags:
        flags.check_sparsity()
        model.use_sparsity(flags.sparsity)
    if not spec.is_on_hub(component):
        model.make_room(model.files())
        model.check_files()
    lora.make_trainable(model, cfg)
    if flags:
        model.use_sparsity(flags.sparsity)  # again, since the checkpoint or --init-lora may have brought gates
    return model
