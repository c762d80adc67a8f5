"""The models of distribution matching distillation (DMD), built on as few copies of Wan as possible.

The student is the generator. The critic gives the fake score, and the frozen teacher the real score.
"""

from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Annotated, Any, NamedTuple

from reeltune.common import console
from reeltune.common.attention.sparse import SparseConfig
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.layers import Adapters
from reeltune.common.models.wan.encoder import statistics
from reeltune.common.weights import hub, lora_files

Transformers = dict[str, wan.WanTransformer]
"""By pipeline component: one transformer, or Wan 2.2's two experts."""


@dataclass(frozen=True)
class DMDConfig(ModelConfig):
    """The flags that every recipe with distribution matching shares."""

    generator_every: Annotated[int, Range(at_least=1)] = 5
    """In DMD the student updates once in this many steps, and the critic on every step."""
    critic_lr: Annotated[float | None, Range(above=0)] = None
    """The learning rate of DMD's critic. Default: --lr, which is the student's."""
    teacher: str | None = None
    """DMD's teacher: a bidirectional Wan of the same VAE and task. Default: --model, or for a causal one --critic."""
    critic: str | None = None
    """The bidirectional Wan that DMD's critic starts from. Default: --model, or the last one in --init's history."""

    def warn_if_student_never_updates(self, steps: int) -> None:
        """Warn if a run of `steps` steps ends before the student's first update."""
        if 0 < steps < self.generator_every:
            console.warn(f"The student's first update is at step {self.generator_every}, after --steps {steps}.")


@dataclass(frozen=True)
class DMDModel:
    """The student, the critic or the teacher, without weights yet. Several may share their transformers."""

    spec: wan.WanSpec
    transformers: Transformers
    adapters: Adapters
    """The LoRA adapters to call the transformers with. In the student and the critic, the last one trains."""


class DMDModels(NamedTuple):
    """The three models of DMD."""

    student: DMDModel
    critic: DMDModel
    teacher: DMDModel


def build(
    cfg: ModelConfig, spec: wan.WanSpec, *, teacher: str | None, critic: str | None, style: Path | None
) -> DMDModels:
    """Build the three models. `teacher` and `critic` name other models; None means the student's base, `spec`.

    With LoRA, all that start from one model share a frozen copy of it. `style` is a LoRA for the teacher, which the
    student and the critic get too if they start from the teacher's weights.
    """
    teacher_spec, critic_spec = _read_spec(teacher, "--teacher", spec), _read_spec(critic, "--critic", spec)
    student_style = None if teacher else style
    critic_style = style if critic == teacher else None
    if cfg.full and cfg.init_lora and student_style:
        raise UserError("With --full, the student starts from --style-lora or from --init-lora. Give only one.")
    if any(lora_files.read_metadata(file).get("sparsity") is not None for file in _loras(style, teacher_spec).values()):
        raise UserError(
            f"--style-lora {style} needs sparse attention, and the teacher is dense. Train it without --sparsity."
        )

    dense: dict[str, Any] = asdict(SparseConfig()) if isinstance(cfg, SparseConfig) else {}
    dense_cfg = replace(cfg, init_lora=None, **dense)  # for critic and teacher
    if cfg.full:  # the style is merged into weights that train
        students = _trainable(spec, cfg, cfg.init_lora or student_style)
        critics = _trainable(critic_spec, dense_cfg, critic_style)
    else:
        students = _trainable(spec, cfg, cfg.init_lora)
        for component, file in _loras(student_style, spec).items():
            _check_exportable(students[component], file)
            lora.apply(students[component], file, adapter="style")
        critics = _frozen(critic_spec, dense_cfg, critic_style) if critic else students
        for model in critics.values():
            lora.make_trainable(model, dense_cfg, "critic")
    if cfg.full or teacher not in (None, critic):
        teachers = _frozen(teacher_spec, dense_cfg, style)
    else:
        teachers = critics if teacher else students
    return DMDModels(
        student=DMDModel(spec, students, ("style", "default")),
        critic=DMDModel(critic_spec, critics, ("style", "critic")),
        teacher=DMDModel(teacher_spec, teachers, ("style",)),
    )


def identities(critic: DMDModel, teacher: DMDModel, style: Path | None) -> dict[str, str]:
    """Fingerprints of the critic's start, the teacher and the style, which a resume must find unchanged."""
    styles = hub.fingerprint(*map(lora_files.find, _loras(style, teacher.spec).values()))
    return {"--critic": critic.spec.identity, "--teacher": teacher.spec.identity, "--style-lora": styles}


def _trainable(spec: wan.WanSpec, cfg: ModelConfig, init_lora: Path | None) -> Transformers:
    files = _loras(init_lora, spec)
    return {name: wan.build(spec, replace(cfg, init_lora=files.get(name)), name) for name in spec.transformers}


def _frozen(spec: wan.WanSpec, cfg: ModelConfig, style: Path | None) -> Transformers:
    models = {name: wan.build(spec, replace(cfg, full=True), name).requires_grad_(False) for name in spec.transformers}
    for component, file in _loras(style, spec).items():
        lora.apply(models[component], file, adapter="style")
    return models


def _check_exportable(student: wan.WanTransformer, style: Path) -> None:
    if lora.read(student, style).deltas:
        raise UserError(
            f"--style-lora {style} also changes whole weights, which the exported LoRA could not hold. "
            "Merge it into the model with recipes/convert_lora.py, and distil that."
        )


def _loras(path: Path | None, spec: wan.WanSpec) -> dict[str, Path]:
    """By component, the LoRAs that `path` holds for a model. With two experts, it may hold only one's."""
    if path is None:
        return {}
    if len(spec.transformers) == 1:
        return dict.fromkeys(spec.transformers, path)
    found = {expert.component: file for expert in wan.EXPERTS.values() if (file := expert.own_lora(path))}
    if not found:
        raise UserError(f"{path} has no high_noise/ or low_noise/ folder, so it is unclear which expert it is for.")
    return found


def _read_spec(model: str | None, flag: str, student: wan.WanSpec) -> wan.WanSpec:
    """The spec of a teacher or critic, which must take the same latents and inputs as the student."""
    if model is None:
        return student
    base = None
    if Path(model).expanduser().is_file():  # a single transformer file uses the student's VAE and text encoder
        base = f"{student.hub_id}@{student.folder.name}" if student.hub_id else str(student.folder)
    spec = wan.read_spec(model, base, flag=flag)
    for what, describe in (("latents", _latent_space), ("inputs", _input_sizes)):
        if describe(spec) != describe(student):
            raise UserError(f"{flag} {model} has other {what} than the student. Pick a model of the same VAE and task.")
    return spec


def _latent_space(spec: wan.WanSpec) -> object:
    return spec.spatial_scale, spec.size_multiple, [values.flatten().tolist() for values in statistics(spec)]


def _input_sizes(spec: wan.WanSpec) -> object:
    return [spec.config.get(key) for key in ("in_channels", "text_dim", "image_dim")]
