"""HunyuanVideo's `Spec`, read from a pipeline's configs."""

from pathlib import Path
from typing import Any

from reeltune import ASSETS
from reeltune.common.errors import UserError
from reeltune.common.models.hunyuan import key_map
from reeltune.common.models.spec import Spec
from reeltune.common.weights import hub, weight_files

_RELEASED = {"fps": 24, "height": 480, "width": 832, "frames": 49, "sample_steps": 50, "guidance": 6.0, "defaults": {}}


def read_spec(model: str | None, base_model: str | None = None, start_image: bool = False) -> Spec:
    """Describe the HunyuanVideo model that --model and --base-model name, or the bundled toy."""
    if start_image:
        raise UserError("HunyuanVideo is a text-to-video model and takes no start image. Use a Wan I2V model.")
    model = model or str(ASSETS / "toy-hunyuan")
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
    return Spec(
        family="hunyuan",
        folder=folder,
        hub_id=hub_id,
        config=config,
        transformers={"transformer": path},
        identity=hub_id if hub_id and not base_model else hub.fingerprint(path),
        needs_image=False,
        latent_channels=vae["latent_channels"],
        spatial_scale=vae["spatial_compression_ratio"],
        size_multiple=vae["spatial_compression_ratio"] * config["patch_size"],
        temporal_scale=vae["temporal_compression_ratio"],
        **settings,
    )
