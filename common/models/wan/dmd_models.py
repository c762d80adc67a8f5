"""The three networks of distribution matching: student, critic and teacher, on as few copies of Wan as possible."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reeltune.common.errors import UserError
from reeltune.common.models import lora, wan
from reeltune.common.models.layers import Adapters
from reeltune.common.models.wan.vae import statistics
from reeltune.common.weights import hub, lora_files

Models = dict[str, wan.WanTransformer]
"""By component."""


@dataclass(frozen=True)
class Part:
    """One network, still without weights: a transformer for each expert, and the adapters that make it this one."""

    spec: wan.WanSpec
    models: Models
    adapters: Adapters


def build(
    cfg: Any, spec: wan.WanSpec, *, teacher: str | None, critic: str | None, style: Path | None
) -> tuple[Part, Part, Part]:
    """Student, critic and teacher. A network that is not given its own model starts from the student's.

    With LoRA those share one frozen base. `style` is a LoRA for the teacher, and for whichever starts from its weights.
    """
    dense = {"sparsity": None, "sparsity_ramp": 0} if hasattr(cfg, "sparsity") else {}
    plain = replace(cfg, init_lora=None, **dense)
    teacher_spec, critic_spec = _other(teacher, "--teacher", spec), _other(critic, "--critic", spec)
    if style and cfg.full and cfg.init_lora and not teacher:
        raise UserError("With --full, the student starts from --style-lora or from --init-lora. Give only one.")

    files = [file for component in teacher_spec.transformers if (file := _file(style, teacher_spec, component))]
    if any(lora_files.read_metadata(file).get("sparsity") is not None for file in files):
        raise UserError(
            f"--style-lora {style} needs sparse attention, and the teacher is dense. Train it without --sparsity."
        )

    def load(spec: wan.WanSpec, cfg: Any, start: Path | None = None) -> Models:
        return {c: wan.build(spec, replace(cfg, init_lora=_file(start, spec, c)), c) for c in spec.transformers}

    def frozen(spec: wan.WanSpec) -> Models:
        return {c: model.requires_grad_(False) for c, model in load(spec, replace(plain, full=True)).items()}

    def styled(spec: wan.WanSpec, models: Models, wanted: bool = True) -> Models:
        for component, model in models.items():
            if wanted and (file := _file(style, spec, component)):
                if not (cfg.full or teacher) and lora.read(model, file).deltas:
                    raise UserError(
                        f"--style-lora {file} also changes whole weights, which the exported LoRA could not hold. "
                        "Merge it into the model with recipes/convert_lora.py, and distil that."
                    )
                lora.apply(model, file, adapter="style")
        return models

    if cfg.full:  # whole weights take the style in
        students = load(spec, cfg, cfg.init_lora or (None if teacher else style))
        critics = load(critic_spec, plain, style if critic == teacher else None)
    else:
        students = styled(spec, load(spec, cfg, cfg.init_lora), not teacher)
        bases = styled(critic_spec, frozen(critic_spec), critic == teacher) if critic else students
        critics = {component: lora.make_trainable(model, plain, "critic") for component, model in bases.items()}
    teachers = styled(teacher_spec, frozen(teacher_spec)) if teacher or cfg.full else students
    return (
        Part(spec, students, ("style", "default")),
        Part(critic_spec, critics, ("style", "critic")),
        Part(teacher_spec, teachers, ("style",)),
    )


def identities(critic: Part, teacher: Part, style: Path | None) -> dict[str, str]:
    """What a resume compares, by content."""
    files = [_file(style, teacher.spec, component) for component in teacher.spec.transformers]
    styles = hub.fingerprint(*(lora_files.find(file) for file in files if file))
    return {"--critic": critic.spec.identity, "--teacher": teacher.spec.identity, "--style-lora": styles}


def _other(model: str | None, flag: str, student: wan.WanSpec) -> wan.WanSpec:
    if model is None:
        return student
    try:
        single_file = Path(model).expanduser().is_file()  # it shares the student's encoders
        base = f"{student.hub_id}@{student.folder.name}" if student.hub_id else str(student.folder)
        spec = wan.read_spec(model, base if single_file else None)
    except UserError as error:
        raise UserError(str(error).replace("--model", flag)) from None
    for name, theirs, ours in zip(("latents", "inputs"), _interface(spec), _interface(student), strict=True):
        if theirs != ours:
            raise UserError(f"{flag} {model} has other {name} than the student. Pick a model of the same VAE and task.")
    return spec


def _interface(spec: wan.WanSpec) -> tuple[Any, Any]:
    latents = spec.spatial_scale, spec.size_multiple, [values.flatten().tolist() for values in statistics(spec)]
    return latents, [spec.config.get(key) for key in ("in_channels", "text_dim", "image_dim")]


def _file(path: Path | None, spec: wan.WanSpec, component: str) -> Path | None:
    """The part of `path` that is for one transformer."""
    if path is None or len(spec.transformers) == 1:
        return path
    found = {expert.component: expert.own_lora(path) for expert in wan.EXPERTS.values()}
    if not any(found.values()):
        raise UserError(f"{path} has no high_noise/ or low_noise/ folder, so it is unclear which expert it is for.")
    return found[component]
