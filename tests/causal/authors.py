"""The inputs with which authors_streams.safetensors was made: weights, prompts and noise that follow from names alone.

That file has the latents of each project's own pipeline, in fp32 on a CPU, at these commits: guandeh17/Self-Forcing
33593df, thu-ml/Causal-Forcing 1fc7bbc, and NVlabs/LongLive e52d9ef (v1.0) and 7860ad9. The first two have no window
and no prompt switch of their own. They ran with `local_attn_size` 21, and the prompt was replaced between two blocks.
"""

import torch

from reeltune.common import rng
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.weights.weight_files import split_name
from tests import tiny
from tests.causal.helpers import noise

AREA = 2, 4
SHOTS = {
    "self-forcing": (8, 2),
    "causal-forcing": (8, 2),
    "causal-forcing-framewise": (22, 2),
    "causal-forcing-2step": (22, 2),
    "causal-forcing-1step": (22, 2),
    "longlive-1": (2, 4, 3),
    "longlive-2": (3, 4, 2),
}
"""The blocks of each shot. All streams outgrow their window, and LongLive's have a cut on each side of that point."""


def weights(entry):
    """A tiny transformer under its original names."""
    found = {}
    with torch.device("meta"):
        parameters = tiny.wan_transformer().named_parameters()
    for name, parameter in parameters:
        layer, leaf = split_name(name)
        values = noise(*parameter.shape, key=f"{entry} {name}")
        values = values / parameter[0].numel() ** 0.5 if values.ndim > 1 else 0.2 * values + ("norm" in name)
        found[f"model.{KEY_MAP.from_diffusers(layer).spellings[0]}{leaf}"] = values
    return found


def checkpoint():
    return {entry: weights(entry) for entry in ("generator", "generator_ema")}


def text(caption):
    return noise(5, tiny.TEXT_WIDTH, key=caption)


def generator():
    """Gives each block's noise [1, channels, frames, *AREA], step by step."""
    return rng.generator("authors")
