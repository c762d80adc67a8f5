"""Wan's `Spec`: which model and task a folder holds, read from its configs, and Wan 2.2's two experts."""

import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, ClassVar, Literal, Self

from reeltune import ASSETS
from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.models.config import ModelFiles
from reeltune.common.models.spec import Spec
from reeltune.common.models.wan import encoder_key_map, key_map
from reeltune.common.weights import component_files, hub, lora_files, weight_files


@dataclass(frozen=True)
class Expert:
    """One of Wan 2.2's two transformers. The noise level picks between them; there is no router."""

    name: str
    """The name of its role, its metrics and its folder of LoRA files."""
    component: str
    """Its name in the diffusers pipeline."""

    def own_lora(self, path: Path) -> Path | None:
        """This expert's LoRA folder in a run, checkpoint or `lora` folder; or a file whose keys name this expert."""
        if path.is_file():
            return path if self.component in lora_files.components_in(path) else None
        return next((own for own in (path / "lora" / self.name, path / self.name) if own.is_dir()), None)


EXPERTS = {"high": Expert("high_noise", "transformer"), "low": Expert("low_noise", "transformer_2")}


def has_expert_loras(path: Path) -> bool:
    """Whether a run, checkpoint, `lora` folder or file keeps its LoRAs by expert."""
    return any(expert.own_lora(path) for expert in EXPERTS.values())


def loras_expert(path: Path) -> Literal["high", "low"] | None:
    """`high` or `low`, if `path` has a LoRA for that expert alone."""
    high, low = (expert.own_lora(path) for expert in EXPERTS.values())
    return None if bool(high) == bool(low) else "high" if high else "low"


def expert_named_in(text: str) -> Expert | None:
    """The expert that a name such as `wan2.2_t2v_low_noise_14B` speaks of, if it is just one."""
    found = [e for which, e in EXPERTS.items() if re.search(rf"(?<![a-z]){which}[ _-]?noise", text.lower())]
    return found[0] if len(found) == 1 else None


@dataclass(frozen=True, kw_only=True)
class WanSpec(Spec):
    """A Wan model's description: the common fields, its kind of image conditioning, and its experts' boundary."""

    image_channels: bool
    """The start image comes in as extra input channels (the 14B image-to-video models)."""
    control: bool
    """Fun-Control: a control video comes in as further channels, and the start image is optional."""
    boundary: float | None
    """With two experts: the high-noise one serves shifted sigmas from here up."""
    low_noise_guidance: float
    large_shift: float
    """The shift at 720p."""
    entry: str | None = None
    """If the transformer is a pickle that holds several models: the one to read, in place of the usual one."""

    stream_decoder_bytes: ClassVar[int] = 10 * 1024  # measured on the released VAEs' sizes, in bf16

    def with_shift(self, shift: float) -> Self:
        """This model, sampled with one timestep shift at every size."""
        return replace(super().with_shift(shift), large_shift=shift)

    def component_at(self, sigma: float) -> str:
        """The transformer that serves a shifted noise level."""
        if self.boundary is None:
            return next(iter(self.transformers))
        return "transformer" if sigma >= self.boundary else "transformer_2"

    def lora_subfolder(self, component: str) -> str:
        """The folder under `lora/` for an expert's files. Both experts have the same keys, so each needs its own."""
        if len(self.transformers) == 1:
            return ""
        return next(expert.name for expert in EXPERTS.values() if expert.component == component)

    def other_expert_named(self, component: str, *names: str) -> str | None:
        """The other expert's name, if the first of `names` that speaks of an expert speaks of that one."""
        expert = next(filter(None, map(expert_named_in, names)), None)
        return expert.name if expert and len(self.transformers) > 1 and expert.component != component else None

    def index_entries(self) -> dict[str, Any]:
        """The experts' boundary, which the pipeline that supplied the encoders may lack."""
        return {} if self.boundary is None else {"boundary_ratio": self.boundary}

    def noise_range(self, component: str) -> tuple[float, float]:
        """The shifted noise levels that a transformer serves. The boundary itself is the high-noise expert's."""
        if self.boundary is None:
            return 0.0, 1.0
        return (self.boundary, 1.0) if component == "transformer" else (0.0, self.boundary)

    def check_partner(self, other: "WanSpec") -> "WanSpec":
        """Check that an expert of `other` can continue a sample from an expert of this model. Returns `other`."""
        ours, theirs = (
            (spec.boundary, spec.spatial_scale, spec.config["in_channels"], spec.config["text_dim"])
            for spec in (self, other)
        )
        if ours != theirs:
            raise UserError(
                "The two experts come from different kinds of model: their boundary, VAE scale, input channels and "
                f"text width are {ours} and {theirs}. Combine runs that started from the same --model."
            )
        return other

    def training_shift(self, flag: float | None, size: tuple[int, int, int]) -> float:
        """The timestep shift for training: --shift, or else the sampling shift for (frames, height, width)."""
        if flag is not None and not 0 < flag < math.inf:
            raise UserError(f"--shift is {flag}; it must be above 0. 1 shifts nothing.")
        return flag or self.shift_at(*size[1:])

    def shift_at(self, height: int, width: int) -> float:
        """The timestep shift for sampling at this resolution."""
        return self.large_shift if height * width >= 640 * 1024 else self.shift


def read_spec(
    model: str | None,
    base_model: str | None = None,
    start_image: bool = False,
    *,
    files: ModelFiles | None = None,
    last_image: bool = False,
    flag: str = "--model",
) -> WanSpec:
    """Describe the Wan model that --model, --base-model and `files` name, or the bundled toy.

    `start_image` makes TI2V-5B or Fun-Control, which can do without one, an image-to-video model. With `last_image`
    a model is given the last frame as well as the first. Error messages call the model `flag`.
    """
    model, files = model or str(ASSETS / "toy-wan"), files or ModelFiles()
    local = _local_transformers(model, flag)
    if base_model is None and (len(local) == 2 or Path(model).expanduser().is_file()):
        base_model = _released_base(model, local["transformer"], flag, len(local) == 2 or bool(files.low_noise_model))
    folder, hub_id, index = pipeline = hub.locate(model, base_model, flag)
    if not (transformers := pipeline.transformers("WanTransformer3DModel")):
        raise UserError(
            f"{base_model or model} is a {index.get('_class_name')}, not a Wan text- or image-to-video model. "
            "Pick another model, or the recipe for its family (recipes/hunyuan_lora.py for HunyuanVideo)."
        )
    config = hub.read_json(next(iter(transformers.values())) / "config.json")
    if base_model:
        if not local:
            raise UserError(f"{flag} {model}: no such file. With --base-model, it names a local transformer.")
        if len(transformers) == 2 and len(local) == 1 and not files.low_noise_model:
            _check_one_for_both(model, base_model, flag)
        transformers, config = local, _infer_config(local["transformer"], config["attention_head_dim"], flag)
    if files.low_noise_model:
        transformers = _with_low_noise_model(transformers, config, files.low_noise_model)

    vae = hub.read_json(folder / "vae" / "config.json")
    channels, scale = vae.get("z_dim", 16), vae.get("scale_factor_spatial", 8)
    temporal_scale = vae.get("scale_factor_temporal", 4)
    control = config["in_channels"] == 3 * channels + temporal_scale
    image_channels = control or config["in_channels"] == 2 * channels + temporal_scale
    if not (image_channels or config["in_channels"] == channels):
        raise UserError(
            f"{model} takes {config['in_channels']} input channels beside a VAE of {channels}, so it is no T2V, I2V "
            f"or Wan 2.2 Fun-Control model for that VAE. Check {flag} and --base-model."
        )
    last_image = last_image or bool(config.get("pos_embed_seq_len"))  # the FLF2V checkpoint has no other task
    if last_image and not image_channels:
        raise UserError(f"{model} takes no last frame. Use one of the 14B image-to-video models.")
    both_tasks = bool(index.get("expand_timesteps"))
    if start_image and not (image_channels or both_tasks):
        raise UserError(f"{model} is a text-to-video model and takes no start image. Use an I2V model or TI2V-5B.")

    boundary = None
    if len(transformers) == 2:  # a --base-model's boundary may be another task's
        boundary = (None if base_model else index.get("boundary_ratio")) or released_boundary(image_channels)
        if not 0 < boundary < 1:
            raise UserError(
                f"boundary_ratio in {folder / 'model_index.json'} must lie between 0 and 1, not {boundary}."
            )
    settings = _released_settings(both_tasks, image_channels, experts=bool(boundary or index.get("boundary_ratio")))
    hints = hub.read_hints(folder)
    settings = {"large_shift": settings["shift"], "low_noise_guidance": settings["guidance"], **settings, **hints}
    settings["large_shift"] = hints.get("shift", settings["large_shift"])
    settings["low_noise_guidance"] = hints.get("guidance", settings["low_noise_guidance"])
    identity = hub_id if hub_id and not base_model else hub.fingerprint(*transformers.values())
    if identity == hub_id and files.low_noise_model:
        identity += f"+{hub.fingerprint(transformers['transformer_2'])}"
    encoders = [(encoder_key_map.VAE, files.vae), (encoder_key_map.CLIP, files.image_encoder)]
    encoders += [(encoder_key_map.UMT5, file) for file in files.text_encoder]
    return WanSpec(
        family="wan",
        folder=folder,
        hub_id=hub_id,
        config=config,
        transformers=transformers,
        single_files=component_files.single_files(folder, encoders),
        identity=identity,
        needs_image=start_image or last_image or (image_channels and not control),
        needs_last_image=last_image,
        image_channels=image_channels,
        control=control,
        boundary=boundary,
        latent_channels=channels,
        spatial_scale=scale,
        size_multiple=scale * config["patch_size"][1],
        temporal_scale=temporal_scale,
        **settings,
    )


def with_experts(spec: Spec) -> WanSpec:
    """A spec with two experts. A model with one transformer, such as the toy, uses it as the start of both."""
    if not isinstance(spec, WanSpec) or (spec.needs_image and not spec.image_channels):
        raise UserError(f"The model in {spec.folder} has no experts. Use a Wan 2.2 A14B model.")
    if len(spec.transformers) == 2:
        return spec
    (path,) = spec.transformers.values()
    boundary = released_boundary(spec.image_channels)
    return replace(spec, transformers={expert.component: path for expert in EXPERTS.values()}, boundary=boundary)


def is_original_layout(model: str) -> bool:
    """Whether --model is a Wan 2.2 folder as its authors publish it, which has no model_index.json."""
    return (Path(model).expanduser() / f"{EXPERTS['high'].name}_model").is_dir()


def released_boundary(image: bool) -> float:
    """The sigma at which the released A14B models change experts, for image- or text-to-video."""
    return 0.9 if image else 0.875


def _local_transformers(model: str, flag: str) -> dict[str, Path]:
    """The transformers at a local path that is no pipeline: two experts in the original layout, or a single one."""
    path = Path(model).expanduser().resolve()
    experts = {expert.component: path / f"{expert.name}_model" for expert in EXPERTS.values()}
    missing = [folder for folder in experts.values() if not folder.is_dir()]
    if len(missing) == 1:
        raise UserError(f"{flag} {model} lacks {missing[0].name}/. Download both experts, even to train one.")
    return experts if not missing else {"transformer": path} if path.exists() else {}


def _infer_config(path: Path, head_dim: int, flag: str) -> dict[str, Any]:
    return key_map.infer_config(weight_files.open_weights(path, key_map.KEY_MAP).shapes, head_dim, flag)


def _check_one_for_both(model: str, base_model: str, flag: str) -> None:
    """One transformer beside a pipeline with two experts is nearly always half of the model."""
    facts = f"{flag} {model} is one transformer, and {base_model} has two experts."
    if flag != "--model":
        return console.warn(f"{facts} It serves all noise levels, which is wrong for one of Wan 2.2's experts.")
    raise UserError(
        f"{facts} Pass the high-noise file as --model and the low-noise one as --low-noise-model. For a model that "
        "has no experts, name a pipeline with one transformer as --base-model."
    )


def _with_low_noise_model(transformers: dict[str, Path], config: dict[str, Any], file: Path) -> dict[str, Path]:
    """The two experts, when --low-noise-model is the second."""
    high, low = next(iter(transformers.values())), file.expanduser().resolve()
    if not low.exists():
        raise UserError(f"--low-noise-model {file}: no such file. Give the low-noise expert's file or folder.")
    theirs = _infer_config(low, config["attention_head_dim"], "--low-noise-model")
    for name in ("in_channels", "num_attention_heads", "num_layers", "ffn_dim"):
        if theirs[name] != config[name]:
            raise UserError(
                f"--low-noise-model {file} has {name} {theirs[name]}, and --model has {config[name]}. "
                "Pass both experts of one model and task."
            )
    if hub.fingerprint(high) == hub.fingerprint(low):
        raise UserError(f"--low-noise-model {file} has the same weights as --model. Pass each expert's own file.")
    if expert_named_in(high.name) == EXPERTS["low"] or expert_named_in(file.name) == EXPERTS["high"]:
        console.warn(f"--model is {high.name} and --low-noise-model is {file.name}. By their names, they are swapped.")
    return {"transformer": high, "transformer_2": low}


def _released_base(model: str, path: Path, flag: str, experts: bool) -> str:
    """The Hub pipeline with the configs, tokenizer and encoders of a transformer that has a released model's sizes."""
    config = _infer_config(path, 1, flag)  # with heads of 1, their number is the width
    channels, width = config["in_channels"], config["num_attention_heads"]
    if config["text_dim"] != 4096 or config["out_channels"] not in ((16,) if experts else (16, 48)):
        raise UserError(
            f"{flag} {model} is only a transformer, and has no released model's sizes. "
            "Name the pipeline with its encoders as --base-model."
        )
    if experts:
        name = f"Wan2.2-{'T2V' if channels == 16 else 'I2V'}-A14B-Diffusers"
    elif config["out_channels"] == 48:
        name = "Wan2.2-TI2V-5B-Diffusers"
    elif config["image_dim"]:
        name = "Wan2.1-FLF2V-14B-720P-diffusers" if config["pos_embed_seq_len"] else "Wan2.1-I2V-14B-480P-Diffusers"
    elif (channels, width) == (16, 1536):
        name = "Wan2.1-T2V-1.3B-Diffusers"
    else:
        other = " If it is Wan 2.1, pass --base-model Wan-AI/Wan2.1-T2V-14B-Diffusers." if channels == 16 else ""
        raise UserError(
            f"{flag} {model} has the sizes of one of Wan 2.2's two experts. Pass the high-noise file as --model and "
            f"the low-noise one as --low-noise-model.{other}"
        )
    console.say(f"The rest of the pipeline comes from Wan-AI/{name}; --base-model names another.")
    return f"Wan-AI/{name}"


def _released_settings(both_tasks: bool, image: bool, experts: bool) -> dict[str, Any]:
    """The sampling settings of Wan's authors. The published diffusers folders do not record them all."""
    usual = {"fps": 16, "height": 480, "width": 832, "frames": 81, "defaults": {}}
    if both_tasks:
        return usual | {
            "fps": 24,
            "height": 704,
            "width": 1280,
            "frames": 121,
            "shift": 5.0,
            "sample_steps": 50,
            "guidance": 5.0,
        }
    if experts and image:
        return usual | {"shift": 5.0, "sample_steps": 40, "guidance": 3.5}
    if experts:
        return usual | {"shift": 12.0, "sample_steps": 40, "guidance": 4.0, "low_noise_guidance": 3.0}
    return usual | {"shift": 3.0, "large_shift": 5.0, "sample_steps": 40 if image else 50, "guidance": 5.0}
