"""HunyuanVideo's `Spec`, read from a pipeline's configs."""

from pathlib import Path
from typing import Any

from reeltune import ASSETS
from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.models.config import ModelFiles
from reeltune.common.models.hunyuan import encoder_key_map, key_map
from reeltune.common.models.spec import Spec
from reeltune.common.weights import component_files, hub, weight_files

_RELEASED_BASE = "hunyuanvideo-community/HunyuanVideo"
_RELEASED = {"fps": 24, "height": 480, "width": 832, "frames": 49, "sample_steps": 50, "guidance": 6.0, "defaults": {}}


def read_spec(
    model: str | None, base_model: str | None = None, start_image: bool = False, *, files: ModelFiles | None = None
) -> Spec:
    """Describe the HunyuanVideo model that --model, --base-model and `files` name, or the bundled toy."""
    files = files or ModelFiles()
    if files.low_noise_model or files.image_encoder:
        raise UserError("--low-noise-model and --image-encoder are for Wan. HunyuanVideo has neither; leave them out.")
    if start_image:
        raise UserError("HunyuanVideo is a text-to-video model and takes no start image. Use a Wan I2V model.")
    model = model or str(ASSETS / "toy-hunyuan")
    if base_model is None and _has_released_size(model):
        base_model = _RELEASED_BASE
        console.say(f"The rest of the pipeline comes from {base_model}; --base-model names another.")
    folder, hub_id, index = pipeline = hub.locate(model, base_model)
    if not pipeline.transformers("HunyuanVideoTransformer3DModel"):
        raise UserError(
            f"{base_model or model} is a {index.get('_class_name')}, not a HunyuanVideo model. "
            "Pick another model, or the recipe for its family (recipes/wan_lora.py for Wan)."
        )
    path = folder / "transformer"
    config = hub.read_json(path / "config.json")
    if base_model:
        path = Path(model).expanduser().resolve()
        if not path.exists():
            raise UserError(f"--model {model}: no such file. With --base-model, it names a local transformer.")
        config = key_map.infer_config(weight_files.open_weights(path, key_map.KEY_MAP).shapes, config)

    vae = hub.read_json(folder / "vae" / "config.json")
    if config.get("image_condition_type") or config["in_channels"] != vae["latent_channels"]:
        raise UserError(
            f"{model} is an image-to-video model, or belongs to another VAE. Only text-to-video HunyuanVideo is "
            "supported; for image-to-video use Wan."
        )
    solver = hub.read_json(folder / "scheduler" / "scheduler_config.json")
    settings: dict[str, Any] = _RELEASED | {"shift": solver.get("shift", 7.0)} | hub.read_hints(folder)
    encoders = [(encoder_key_map.text_encoder_in(file), file) for file in files.text_encoder]
    return Spec(
        family="hunyuan",
        folder=folder,
        hub_id=hub_id,
        config=config,
        transformers={"transformer": path},
        single_files=component_files.single_files(folder, [*encoders, (encoder_key_map.VAE, files.vae)]),
        identity=hub_id if hub_id and not base_model else hub.fingerprint(path),
        needs_image=False,
        latent_channels=vae["latent_channels"],
        spatial_scale=vae["spatial_compression_ratio"],
        size_multiple=vae["spatial_compression_ratio"] * config["patch_size"],
        temporal_scale=vae["temporal_compression_ratio"],
        **settings,
    )


def is_single_file(model: str) -> bool:
    """Whether --model is one file with a HunyuanVideo transformer."""
    return _text_projection(model) is not None


def _has_released_size(model: str) -> bool:
    return _text_projection(model) == (3072, 4096)


def _text_projection(model: str) -> tuple[int, ...] | None:
    path = Path(model).expanduser()
    shapes = weight_files.open_weights(path, key_map.KEY_MAP).shapes if path.is_file() else {}
    return shapes.get("context_embedder.proj_in.weight")
