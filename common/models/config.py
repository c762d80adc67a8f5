"""The flags that choose a model and which of its weights train."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Annotated, Any, Literal

from reeltune.common.attention import Backend
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, flag
from reeltune.common.memory.checkpointing import MemoryMode
from reeltune.common.models.spec import Spec
from reeltune.common.quant import Precision


@dataclass(frozen=True, kw_only=True)
class ModelFiles:
    """Single files, such as ComfyUI's, that replace parts of the pipeline. Those parts are not downloaded."""

    low_noise_model: Path | None = None
    """Wan 2.2's low-noise expert. --model is then the high-noise one."""
    text_encoder: tuple[Path, ...] = ()
    """The text encoder as a single file: UMT5 for Wan; Llama, CLIP or both for HunyuanVideo."""
    vae: Path | None = None
    """The VAE as a single file."""
    image_encoder: Path | None = None
    """The CLIP vision model of Wan 2.1 image-to-video, as a single file."""

    def given_files(self) -> list[str]:
        """Which of these flags are set, as they are typed."""
        return [flag(f.name) for f in fields(ModelFiles) if getattr(self, f.name)]

    def files_from(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """The files in a run's settings that these flags leave open, for `dataclasses.replace`."""
        stored = {f.name: settings.get(f.name) for f in fields(ModelFiles) if not getattr(self, f.name)}
        return {name: Path(v) if isinstance(v, str) else tuple(map(Path, v)) for name, v in stored.items() if v}

    def check_files_used(self, spec: Spec) -> None:
        """Refuse a file that the recipe did not pass on to `read_spec`, and so would ignore."""
        used = {file.component.flag for file in spec.single_files.values()}
        if self.low_noise_model and self.low_noise_model.expanduser().resolve() in spec.transformers.values():
            used.add("--low-noise-model")
        if ignored := [name for name in self.given_files() if name not in used]:
            raise UserError(
                f"This recipe does not read {ignored[0]}. Leave it out, or for Wan or HunyuanVideo pass files=cfg to "
                "`read_spec`."
            )


@dataclass(frozen=True)
class ModelConfig(ModelFiles):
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


def read_spec(family: Any, cfg: Any, start_image: bool = False, last_image: bool = False) -> Any:
    """`read_spec` of any family, for a `ModelFiles` with `model` and `base_model`. A family need not take the files."""
    options: dict[str, Any] = {}
    taken = inspect.signature(family.read_spec).parameters
    for name, value, flags in (("files", cfg, cfg.given_files()), ("last_image", True, ["--last-image"] * last_image)):
        if flags and name not in taken:
            raise UserError(f"This model's family does not take {flags[0]}. Leave it out.")
        if flags:
            options[name] = value
    return family.read_spec(cfg.model, cfg.base_model, start_image, **options)
