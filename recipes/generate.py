"""Sample a video from a run, the way that it was trained, or from any model with or without LoRA files.

python recipes/generate.py --run runs/default --prompt "a red square moving left" --output out.mp4
python recipes/generate.py --model Wan-AI/Wan2.1-T2V-1.3B-Diffusers --lora style.safetensors --prompt "..."
"""

from dataclasses import dataclass, replace
from pathlib import Path

import torch

from reeltune.common import console, data, rng
from reeltune.common.attention import Backend
from reeltune.common.errors import UserError
from reeltune.common.models import families, lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import launch
from reeltune.common.run.finished import read_run


@dataclass(frozen=True)
class Config:
    """Sample one video."""

    prompt: str
    """What the video should show."""
    output: Path = Path("out.mp4")
    """The video to write."""
    run: Path | None = None
    """A run folder, or one of its checkpoints. It supplies the model, the trained weights and the sizes."""
    model: str | None = None
    """A diffusers folder, a Hub id or a single transformer file. Default: the run's, or the bundled toy."""
    base_model: str | None = None
    """With a single file as --model: the diffusers folder or Hub id that has its VAE and text encoder."""
    lora: tuple[Path, ...] = ()
    """LoRA files, in any format that convert_lora.py reads. They add up, and add to a run's."""
    strength: float = 1.0
    """Multiplies the effect of every LoRA."""
    image: Path | None = None
    """The first frame, for image-to-video models and TI2V-5B."""
    negative_prompt: str | None = None
    """What guidance steers away from. Default: the run's, or nothing."""
    frames: int | None = None
    """Default: the run's, or the model's. So too for height and width."""
    height: int | None = None
    width: int | None = None
    steps: int | None = None
    """Solver steps. Default: the model's."""
    guidance: float | None = None
    """Guidance scale, as in diffusers. Default: the model's."""
    seed: int = 0
    """Picks the starting noise."""
    attention: Backend = "auto"
    """The dense attention kernel; auto takes the fastest present."""


def with_run(cfg: Config) -> Config:
    """Fill in from the run what the flags leave open."""
    if cfg.run is None:
        return cfg
    run = read_run(cfg.run)
    names = ("frames", "height", "width", "negative_prompt")
    cfg = replace(cfg, **{name: run.settings.get(name) for name in names if getattr(cfg, name) is None})
    if run.settings["full"]:
        if cfg.model:
            raise UserError(f"--run {cfg.run} trained a whole model, so --model has no part to play. Leave it out.")
        return replace(cfg, model=str(run.weights))
    if cfg.model is None:
        cfg = replace(cfg, model=run.settings["model"], base_model=run.settings["base_model"])
    return replace(cfg, lora=(run.weights, *cfg.lora))


def main(cfg: Config) -> None:
    if cfg.output.suffix.lower() != ".mp4" or cfg.output.is_dir():
        raise UserError(f"--output {cfg.output} must name an .mp4 file.")
    if cfg.steps is not None and cfg.steps < 1:
        raise UserError(f"--steps is {cfg.steps}; it must be 1 or more.")
    cfg = with_run(cfg)
    family = families.of(cfg.model, cfg.base_model)
    spec = family.read_spec(cfg.model, cfg.base_model, start_image=cfg.image is not None)
    dit = family.build(spec, ModelConfig(full=True, attention=cfg.attention)).requires_grad_(False)
    for index, path in enumerate(cfg.lora):
        lora.apply(dit, path, cfg.strength, f"lora{index}")

    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    dit.compute_dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    console.say(f"Sampling on {device} in {dit.compute_dtype}, with {dit.dense(device)} attention.")
    (prompt,) = data.encode_prompts(
        family.Encoder(spec),
        device,
        [cfg.prompt],
        frames=spec.frames if cfg.frames is None else cfg.frames,
        height=spec.height if cfg.height is None else cfg.height,
        width=spec.width if cfg.width is None else cfg.width,
        negative_prompt=cfg.negative_prompt or "",
        media={"image": cfg.image},
    )
    sampler = family.Sampler(spec, dit.load_weights(device))
    noise = rng.generator(cfg.seed, "sample", 0)
    latents = sampler(prompt.conditioning, prompt.negative, prompt.latent_shape, noise, cfg.steps, cfg.guidance)
    data.write_video(cfg.output, sampler.decode(latents), spec.fps)
    console.say(f"Wrote {cfg.output}")


if __name__ == "__main__":
    launch(main, Config)
