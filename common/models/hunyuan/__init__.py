"""The HunyuanVideo family, text-to-video. This package implements `families.Family`."""

from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.hunyuan.encoder import Encoder
from reeltune.common.models.hunyuan.sampling import Sampler
from reeltune.common.models.hunyuan.spec import is_single_file, read_spec
from reeltune.common.models.hunyuan.transformer import HunyuanTransformer
from reeltune.common.models.spec import Spec

__all__ = ["Encoder", "Sampler", "build", "is_single_file", "read_spec"]


def build(spec: Spec, cfg: ModelConfig, component: str = "transformer") -> HunyuanTransformer:
    """Build the transformer on the meta device, with the LoRA that `cfg` asks for."""
    return lora.make_trainable(HunyuanTransformer.meta_model(spec, component, cfg.attention), cfg)
