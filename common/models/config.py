"""The flags that choose a model and which of its weights train."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Literal

from reeltune.common.attention import Backend
from reeltune.common.flags import Range
from reeltune.common.memory.checkpointing import MemoryMode
from reeltune.common.quant import Precision


@dataclass(frozen=True)
class ModelConfig:
    """The model, its LoRA, its precision and its memory plan."""

    model: str | None = None
    """A diffusers folder, a Hub id or a single transformer file. Default: the bundled toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    full: bool = False
    """Train all weights, not a LoRA."""
    rank: Annotated[int, Range(at_least=1)] = 32
    """The LoRA's rank."""
    alpha: Annotated[float | None, Range(above=0)] = None
    """The LoRA's update is scaled by alpha / rank. Default: the rank."""
    lora_targets: tuple[str, ...] | None = None
    """Endings of the names of the linear layers to adapt, such as `to_q ffn.net.2`. Default: the family's."""
    init_lora: Path | None = None
    """Start from this LoRA file, in any format that convert_lora.py reads."""
    base_precision: Precision = "bf16"
    """Of the blocks' linear layers. fp8 halves their memory and nvfp4 quarters it; bf16 quantises nothing."""
    seed: int = 0
    """Every random number of a run follows from this."""
    attention: Backend = "auto"
    """The dense attention kernel; auto takes the fastest present."""
    memory_gb: Annotated[float | None, Range(above=0)] = None
    """GiB of GPU memory to stay within; more memory means less recomputation. Default: what is free."""
    memory_plan: Literal["auto", MemoryMode] = "auto"
    """How to fit the GPU; auto takes the fastest plan that does. No plan changes the precision."""
