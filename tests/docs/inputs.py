"""What the manual's reader is taken to have: released models, as tiny stand-ins, and clips, prompts and LoRA files."""

import json
import shutil

import numpy as np
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

from tests import tiny, tiny_control, tiny_hunyuan
from tests.causal import scenes
from tests.configs import hub

SIZE, FRAMES = 32, 21
PLACEHOLDERS = {"MODEL": hub.WAN_1_3B, "ROW": "lora"}
_HINTS = json.dumps({"height": SIZE, "width": SIZE, "frames": FRAMES, "sample_steps": 2})


def write_hub(cache):
    """Every Wan has the same text encoder and, but for the 5B, the same VAE, as the released ones do."""
    for name, variant in hub.VARIANTS.items():
        folder = hub.snapshot(cache, name)
        tiny_hunyuan.hunyuan_folder(folder) if variant == "hunyuan" else tiny.wan_folder(folder, variant)
        (folder / "reeltune.json").write_text(_HINTS)


def write_files(folder, cache):
    for name in ("clips", "videos"):
        tiny.clip_folder(folder / name, count=2, frames=FRAMES, size=SIZE)
    tiny_control.control_clips(folder, count=2, frames=FRAMES, size=SIZE)
    tiny_control.control_folder(folder / "fun-control")
    (folder / "fun-control" / "base" / "reeltune.json").write_text(_HINTS)
    scenes.unequal(folder / "scenes", SIZE)
    shutil.copy(folder / "clip0.mp4", folder / "pose.mp4")
    (folder / "stills").mkdir()
    for name in ("dancer.png", "first.png", "stills/cat.png"):
        Image.radial_gradient("L").resize((SIZE, SIZE)).save(folder / name)
    (folder / "stills" / "cat.txt").write_text("a ball")
    (folder / "prompts.txt").write_text("a red square moving left\na blue ball moving up\n")

    weights = load_file(hub.snapshot(cache, hub.WAN_1_3B) / "transformer" / "diffusion_pytorch_model.safetensors")
    torch.save({"generator_ema": weights}, folder / "model.pt")
    save_file(weights, folder / "wan2.1_t2v_1.3B_bf16.safetensors")
    return folder


def write_lora(path):
    """For any tiny Wan, in kohya's format."""
    layer, values = "lora_unet_blocks_0_self_attn_q", torch.linspace(-0.1, 0.1, 64)
    save_file({f"{layer}.lora_down.weight": values.view(2, 32), f"{layer}.lora_up.weight": -values.view(32, 2)}, path)


class Names(dict):
    """What a page's Python may use without defining it. Each is made when it is first read."""

    def __init__(self, page):
        super().__init__()
        self.model = {"hunyuan.md": hub.HUNYUAN, "wan22.md": hub.T2V_A14B}.get(page.name, hub.WAN_1_3B)

    def __missing__(self, name):
        import diffusers
        import transformers

        makers = {
            "MODEL": lambda: self.model,
            "pipe": lambda: diffusers.DiffusionPipeline.from_pretrained(self.model),
            "pairs": lambda: [("a red square", np.zeros((tiny.CHANNELS, 3, 4, 4), np.float32))],
            "transformers": lambda: transformers,
        }
        self[name] = makers[name]()
        return self[name]
