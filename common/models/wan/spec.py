"""Which Wan model a folder holds, read from its configs alone."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from reeltune import ASSETS
from reeltune.common.errors import UserError
from reeltune.common.models import sources, weight_files
from reeltune.common.models.spec import Spec
from reeltune.common.models.wan import names


@dataclass(frozen=True, kw_only=True)
class WanSpec(Spec):
    image_channels: bool
    """The start image comes in as extra input channels (the 14B image-to-video models)."""
    boundary: float | None
    """With two experts: the high-noise one serves shifted sigmas from here up."""
    low_noise_guidance: float
    large_shift: float
    """The shift at 720p."""

    def shift_at(self, height: int, width: int) -> float:
        return self.large_shift if height * width >= 640 * 1024 else self.shift


def read_spec(model: str | None, base_model: str | None = None, start_image: bool = False) -> WanSpec:
    """`start_image` makes TI2V-5B, which does both tasks, an image-to-video model."""
    model = model or str(ASSETS / "toy-wan")
    if base_model is None and Path(model).expanduser().is_file():
        raise UserError(
            f"--model {model} is only a transformer. Name its VAE and text encoder's pipeline as --base-model."
        )
    folder, hub_id = sources.locate(base_model or model, "--base-model" if base_model else "--model")
    index = sources.read_json(folder / "model_index.json")
    classes = {name: (index.get(name) or [None, None])[1] for name in ("transformer", "transformer_2")}
    if "WanTransformer3DModel" not in classes.values():
        raise UserError(
            f"{base_model or model} is a {index.get('_class_name')}, not a Wan text- or image-to-video model. "
            "Pick another model, or the recipe for its family (recipes/hunyuan_lora.py for HunyuanVideo)."
        )
    transformers = {name: folder / name for name, found in classes.items() if found}
    if base_model:
        path = Path(model).expanduser().resolve()
        if not path.exists():
            raise UserError(f"--model {model}: no such file. With --base-model, it names a local transformer.")
        head_size = sources.read_json(next(iter(transformers.values())) / "config.json")["attention_head_dim"]
        transformers = {"transformer": path}
        config = names.infer_config(weight_files.open_weights(path, names.NAMING).shapes, head_size)
    else:
        config = sources.read_json(next(iter(transformers.values())) / "config.json")

    vae = sources.read_json(folder / "vae" / "config.json")
    channels, scale = vae.get("z_dim", 16), vae.get("scale_factor_spatial", 8)
    temporal_scale = vae.get("scale_factor_temporal", 4)
    image_channels = config["in_channels"] == 2 * channels + temporal_scale
    if not (image_channels or config["in_channels"] == channels) or config.get("pos_embed_seq_len"):
        raise UserError(
            f"{model} takes {config['in_channels']} input channels beside a VAE of {channels}, or a last frame, so it "
            "is not a text- or image-to-video model for that VAE. Check --model and --base-model."
        )
    both_tasks = bool(index.get("expand_timesteps"))
    if start_image and not (image_channels or both_tasks):
        raise UserError(f"{model} is a text-to-video model and takes no start image. Use an I2V model or TI2V-5B.")

    boundary = index.get("boundary_ratio") if len(transformers) == 2 else None
    settings = _released_settings(both_tasks, image_channels, experts=index.get("boundary_ratio") is not None)
    hints = sources.read_hints(folder)
    settings = {"large_shift": settings["shift"], "low_noise_guidance": settings["guidance"], **settings, **hints}
    settings["large_shift"] = hints.get("shift", settings["large_shift"])
    settings["low_noise_guidance"] = hints.get("guidance", settings["low_noise_guidance"])
    return WanSpec(
        family="wan",
        folder=folder,
        hub_id=hub_id,
        config=config,
        transformers=transformers,
        identity=hub_id if hub_id and not base_model else sources.fingerprint(*transformers.values()),
        needs_image=image_channels or start_image,
        image_channels=image_channels,
        boundary=boundary,
        latent_channels=channels,
        spatial_scale=scale,
        size_multiple=scale * config["patch_size"][1],
        temporal_scale=temporal_scale,
        **settings,
    )


def _released_settings(both_tasks: bool, image: bool, experts: bool) -> dict[str, Any]:
    """How Wan's authors sample each model. The published diffusers folders do not all record it."""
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
