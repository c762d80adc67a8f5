"""A family written against the `Family` protocol alone: plain PyTorch on pooled pixels, with no diffusers class."""

import json
from contextlib import nullcontext
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import nn

from reeltune.common import data, schedulers
from reeltune.common.models import lora
from reeltune.common.models.pipeline import to_frames, to_pixels
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.models.user_code import Source
from reeltune.common.run import Loss, Run, TrainConfig, launch
from reeltune.common.weights import hub
from reeltune.common.weights.weight_files import KeyMap


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        return x + self.down(F.silu(self.up(x)))


class Mlp(Transformer, nn.Module):
    naming, lora_targets = KeyMap({}), ("up", "down")

    def __init__(self, config):
        super().__init__()
        self.config, width = config, config["width"]
        self.embed, self.head = nn.Linear(3, width), nn.Linear(width, 3)
        self.blocks = nn.ModuleList(Block(width) for _ in range(2))

    @classmethod
    def build_architecture(cls, spec):
        with torch.device("meta"):
            return cls(spec.config)

    def block_list(self):
        return list(self.blocks)

    def forward(self, latents, sigma, conditioning):
        x = self.embed(latents.movedim(1, -1)) + (sigma + conditioning["length"]).view(-1, 1, 1, 1, 1)
        for block in self.blocks:
            x = block(x)
        return self.head(x).movedim(-1, 1)


class PixelEncoder:
    text_identity = video_identity = "pixels"
    required_media = optional_media = ()

    def __init__(self, spec):
        self.spec = spec

    def text(self, device):
        return nullcontext(lambda captions: [{"length": torch.tensor(len(caption) / 50)} for caption in captions])

    def video(self, device):
        return nullcontext(lambda media: {"latents": F.avg_pool2d(to_pixels(media["video"], device), 8)})


class EulerSampler:
    device = torch.device("cpu")

    def __init__(self, spec, dit):
        self.spec, self.dit = spec, dit

    @torch.no_grad()
    def __call__(self, conditioning, negative, latent_shape, generator, steps=None, guidance=None):
        x, steps = torch.randn(1, *latent_shape, generator=generator), steps or self.spec.sample_steps
        for step in range(steps):
            x = x - self.dit(x, torch.tensor([1 - step / steps]), conditioning) / steps
        return x

    def decode(self, latents):
        return to_frames(F.interpolate(latents[0], scale_factor=8))


class Pixels:
    Encoder, Sampler = PixelEncoder, EulerSampler

    def read_spec(self, model, base_model=None, start_image=False):
        folder = Path(model)
        return Spec(
            family="Pixels", source=Source.of_class(type(self)), folder=folder, hub_id=None,
            config=hub.read_json(folder / "transformer/config.json"),
            transformers={"transformer": folder / "transformer"}, identity=hub.fingerprint(folder / "transformer"),
            needs_image=False, latent_channels=3, spatial_scale=8, size_multiple=8, temporal_scale=1, fps=16,
            height=32, width=32, frames=9, shift=1.0, sample_steps=2, guidance=1.0, defaults={},
        )  # fmt: skip

    def build(self, spec, cfg, component="transformer"):
        return lora.make_trainable(Mlp.meta_model(spec, component), cfg)


def save_model(folder):
    (folder / "transformer").mkdir(parents=True)
    (folder / "transformer/config.json").write_text(json.dumps({"width": 8}))
    torch.manual_seed(0)
    save_file(Mlp({"width": 8}).state_dict(), folder / "transformer/model.safetensors")


def main(cfg):
    family = Pixels()
    spec = family.read_spec(cfg.model)
    cfg = cfg.for_model(spec)
    model = family.build(spec, cfg)
    with Run(cfg, spec, recipe="pixels") as run:
        clips = data.prepare(cfg, family.Encoder(spec), run.world)
        role = run.train("transformer", model)

        def loss(batch):
            sigma, noise = batch.uniform("sigma"), batch.normal("noise")
            velocity = role.model(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
            return Loss(F.mse_loss(velocity, noise - batch.latents))

        for step in run.steps(clips):
            if step > 0:
                run.log(step, role.update(step, map(loss, clips.at(step))))
            if run.due(step, cfg.sample_every):
                with role.evaluating():
                    run.sample(step, family.Sampler(spec, role.model), clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, TrainConfig)
