"""The LTX-2 family (2, 2.3 and 2.5): video with sound, from text or a first image. It implements `families.Family`."""

from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.ltx2.encoder import Encoder
from reeltune.common.models.ltx2.sampling import Sampler
from reeltune.common.models.ltx2.spec import Ltx2Spec, read_spec
from reeltune.common.models.ltx2.transformer import Ltx2Transformer

__all__ = ["Encoder", "Sampler", "build", "read_spec"]


def build(spec: Ltx2Spec, cfg: ModelConfig, component: str = "transformer") -> Ltx2Transformer:
    """Build the transformer on the meta device, with the LoRA that `cfg` asks for."""
    return lora.make_trainable(Ltx2Transformer.meta_model(spec, component, cfg.attention), cfg)
