"""A tiny Wan 2.2 Fun-Control checkpoint in its published layout, and clips with control videos for it."""

import csv

import torch
from PIL import Image
from safetensors.torch import save_file

from tests import tiny

IN_CHANNELS = 3 * tiny.CHANNELS + 4


def control_folder(path, heads=2, head_size=32):
    """Two experts under their authors' names. `path / "base"` is a pipeline with a VAE and text encoder for them."""
    tiny.wan_folder(path / "base", attention_head_dim=head_size)
    width = heads * head_size
    layers = {
        "patch_embedding": (width, IN_CHANNELS, 1, 2, 2),
        "ref_conv": (width, tiny.CHANNELS, 2, 2),
        "text_embedding.0": (width, tiny.TEXT_WIDTH),
        "text_embedding.2": (width, width),
        "time_embedding.0": (width, 16),
        "time_embedding.2": (width, width),
        "time_projection.1": (6 * width, width),
        "head.head": (4 * tiny.CHANNELS, width),
    }
    tables, scales = {"head.modulation": (1, 2, width)}, []
    for block in ("blocks.0", "blocks.1"):
        layers |= {f"{block}.ffn.0": (48, width), f"{block}.ffn.2": (width, 48), f"{block}.norm3": (width,)}
        tables[f"{block}.modulation"] = (1, 6, width)
        for attention in ("self_attn", "cross_attn"):
            layers |= {f"{block}.{attention}.{name}": (width, width) for name in "qkvo"}
            scales += [f"{block}.{attention}.norm_{name}.weight" for name in "qk"]
    shapes = {f"{name}.weight": shape for name, shape in layers.items()} | tables | dict.fromkeys(scales, (width,))
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()}

    generator = torch.Generator().manual_seed(0)
    for expert in ("high_noise_model", "low_noise_model"):
        weights = {name: torch.randn(shape, generator=generator) for name, shape in shapes.items()}
        for name, values in weights.items():
            values.mul_(values[0].numel() ** -0.5 if values.ndim > 1 else 0.2).add_("norm" in name and "weight" in name)
        (path / expert).mkdir()
        save_file(weights, path / expert / "diffusion_pytorch_model.safetensors")
    return path


def control_pipeline(path):
    """The same model as one diffusers folder, which is how --full exports it."""
    from reeltune.common.models import wan
    from reeltune.common.weights import export

    published = control_folder(path / "published", heads=3)
    model = wan.WanTransformer.meta_model(wan.read_spec(str(published), str(published / "base")))
    export.write(model, model.files(), path)
    return path / "model"


def control_clips(path, count=3, frames=17, size=80):
    """Returns their table. The first has a reference image. By default the token grid is 5x5x5: ragged on each axis."""
    tiny.clip_folder(path, count + 1, frames, size)
    Image.radial_gradient("L").resize((size, size)).save(path / "subject.png")
    with (path / "clips.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["video", "caption", "control_video", "reference_image"])
        for index in range(count):
            reference = "" if index else "subject.png"
            table.writerow([f"clip{index}.mp4", f"clip number {index}", f"clip{index + 1}.mp4", reference])
    return path / "clips.csv"
