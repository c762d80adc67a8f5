"""Wan 2.2's two transformers: one serves the noisy start of sampling, the other its end. There is no router."""

from dataclasses import dataclass, replace
from pathlib import Path

from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.models.wan.spec import WanSpec, released_boundary


@dataclass(frozen=True)
class Expert:
    name: str
    """Names its role, its metrics and its folder of LoRA files."""
    component: str

    def own_lora(self, path: Path) -> Path | None:
        """This expert's part of a run, checkpoint or `lora` folder."""
        return next((own for own in (path / "lora" / self.name, path / self.name) if own.is_dir()), None)


EXPERTS = {"high": Expert("high_noise", "transformer"), "low": Expert("low_noise", "transformer_2")}


def with_experts(spec: Spec) -> WanSpec:
    """`spec` itself, or if it has one transformer, such as the toy, a model with that one as both experts."""
    if not isinstance(spec, WanSpec) or (spec.needs_image and not spec.image_channels):
        raise UserError(f"The model in {spec.folder} has no experts. Use a Wan 2.2 A14B model.")
    if len(spec.transformers) == 2:
        return spec
    (path,) = spec.transformers.values()
    boundary = released_boundary(spec.image_channels)
    return replace(spec, transformers={expert.component: path for expert in EXPERTS.values()}, boundary=boundary)
