"""Fine-tune LTX-2, 2.3 or 2.5 on clips with sound, from text or a first image, as a LoRA or with --full.

accelerate launch recipes/ltx2_lora.py    # the bundled toy and its demo clips; runs on a CPU
accelerate launch recipes/ltx2_lora.py --config recipes/configs/ltx2_3.yaml --data clips/
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune import ASSETS
from reeltune.common import data, schedulers
from reeltune.common.flags import Range
from reeltune.common.models import ltx2
from reeltune.common.run import FineTuneConfig, Loss, Run, launch


@dataclass(frozen=True)
class Config(FineTuneConfig):
    """Fine-tune an LTX-2 model on captioned clips and their sound."""

    shift: Annotated[float | None, Range(above=0)] = None
    """Above 1, training favours noisier inputs. Default: it grows with a clip's tokens, as in sampling."""
    start_image: bool = False
    """Train image-to-video too: half of the clips are given their first frame. Samples then start from an image."""
    audio_weight: Annotated[float, Range(at_least=0)] = 1.0
    """The weight of the audio's loss, beside 1 for the video's."""


class Noised(NamedTuple):
    """A batch on its way to noise."""

    video: Tensor
    sigma: Tensor
    """[batch, frames], with 0 for a given first frame."""
    sound: dict[str, Tensor]
    """The noisy `audio` and its `audio_sigma`. Empty for silent clips."""


def draw_sigma(batch: data.Batch, name: str, shift: float | None) -> Tensor:
    """Logit-normal noise levels, stretched to reach both ends. One in ten is uniform instead."""
    mean = math.log(shift) if shift else 0.95 + 1.1 * (batch.latents[0, 0].numel() - 1024) / 3072
    # Levels are held as 1 - sigma, since on a long clip sigma itself rounds to 1.
    low, high = (1 / (1 + math.exp(mean + deviations)) for deviations in (-2.576, 3.090))  # percentiles 0.5 and 99.9
    uniform = batch.uniform(name)
    stretched = ((-mean - torch.special.ndtri(uniform.double())).sigmoid() - low) / (high - low)
    return torch.where(batch.uniform(f"{name} is uniform") < 0.1, uniform, stretched.float()).clamp(1e-3, 1)


def add_noise(batch: data.Batch, sigma: Tensor, audio_sigma: Tensor, start_image: bool) -> Noised:
    """Move each stream along the line from the clip (sigma 0) to noise (sigma 1)."""
    sigma = sigma[:, None]
    if start_image and batch.latents.shape[2] > 1:
        sigma = sigma.repeat(1, batch.latents.shape[2])
        sigma[:, 0] *= batch.uniform("first frame") >= 0.5
    video = schedulers.add_noise(batch.latents, batch.normal("noise"), sigma)
    if batch.audio is None:
        return Noised(video, sigma, {})
    audio = torch.lerp(batch.audio, batch.normal("audio noise", batch.audio.shape), audio_sigma[:, None, None])
    return Noised(video, sigma, {"audio": audio, "audio_sigma": audio_sigma})


def predict(dit: nn.Module, x: Noised, conditioning: dict[str, Tensor], **options: object) -> tuple[Tensor, ...]:
    """The velocity of the video and, if there is sound, of the audio."""
    velocity = dit(x.video, x.sigma, conditioning | x.sound, **options)
    return velocity if x.sound else (velocity,)


def flow_losses(dit: nn.Module, batch: data.Batch, x: Noised) -> dict[str, Tensor]:
    """Regress each stream's velocity, noise minus clip. A given frame and a silent clip's audio have no loss."""
    video, *audio = predict(dit, x, batch.conditioning)
    error = F.mse_loss(video, batch.normal("noise") - batch.latents, reduction="none")
    if batch.loss_mask is not None:
        error = error * batch.loss_mask
    predicted = (x.sigma > 0).float()
    losses = {"video": (error.mean((1, 3, 4)) * predicted / predicted.mean(1, keepdim=True)).mean()}
    if batch.audio is not None:
        losses["audio"] = F.mse_loss(audio[0], batch.normal("audio noise", batch.audio.shape) - batch.audio)
    return losses


def preservation_loss(dit: nn.Module, batch: data.Batch, x: Noised) -> Tensor:
    """On the same noisy clip, hold the predictions for the class word to those of the model without its LoRA."""
    assert batch.class_conditioning is not None
    with torch.no_grad():
        base = predict(dit, x, batch.class_conditioning, adapters=())
    return torch.stack(list(map(F.mse_loss, predict(dit, x, batch.class_conditioning), base))).sum()


def stream_means(run: Run, parts: list[dict[str, Tensor]], name: str) -> dict[str, float]:
    """Each stream's mean over all ranks' batches that have it, as `val_video_loss` for `val_loss`. Empties `parts`."""
    own = [(stream, value.item()) for part in parts for stream, value in part.items()]
    every = [pair for theirs in run.world.gather_objects(own, "logging") for pair in theirs]
    parts.clear()
    prefix = name.removesuffix("loss")  # a name that ended in `val_loss` would count towards the best step
    return {f"{prefix}{stream}_loss": fmean(x for s, x in every if s == stream) for stream in dict(every)}


def main(cfg: Config) -> None:
    spec = ltx2.read_spec(cfg.model, cfg.base_model, cfg.start_image)
    cfg = cfg.for_model(spec)
    model = ltx2.build(spec, cfg)  # checks the flags against the architecture; loads no weights

    def optimizer(named: dict[str, Tensor]) -> torch.optim.Optimizer:
        settings = {"lr": cfg.lr, "betas": cfg.betas, "eps": cfg.eps, "weight_decay": cfg.weight_decay}
        return cfg.optimizer_class(named.values(), **settings)

    with Run(cfg, spec, recipe="ltx2_lora") as run:
        sources = cfg.data or (str(ASSETS / "demo-sound"),)
        clips = data.prepare(replace(cfg, data=sources), ltx2.Encoder(spec), run.world)
        run.verify(clips, model)
        role = run.train("transformer", model, optimizer=optimizer)
        sampler = ltx2.Sampler(spec, role.model)
        parts: list[dict[str, Tensor]] = []

        def loss(batch: data.Batch, x: Noised) -> Loss:
            losses = flow_losses(role.model, batch, x)
            parts.append({stream: value.detach() for stream, value in losses.items()})
            return Loss(losses["video"] + cfg.audio_weight * losses.get("audio", 0), batch.names, x.sigma[:, -1])

        def step_losses(step: int) -> Iterator[Loss]:
            for batch in clips.at(step):
                sigma, audio_sigma = (draw_sigma(batch, name, cfg.shift) for name in ("sigma", "audio sigma"))
                x = add_noise(batch, sigma, audio_sigma, cfg.start_image)
                yield loss(batch, x)
                if cfg.preserve:  # a term with its own backward pass, so it takes no more memory
                    yield Loss(cfg.preserve * preservation_loss(role.model, batch, x), batch.names, sigma)

        # A discarded step probes memory first. Then the loop goes on from the newest checkpoint; step 0 only evaluates.
        for step in run.steps(clips):
            if step > 0:
                stats = role.update(step, step_losses(step), terms=2 if cfg.preserve else 1)
                run.log(step, stats | stream_means(run, parts, "loss"))
            if run.due(step, cfg.eval_every):
                with role.evaluating():
                    fixed = clips.at_fixed_noise()
                    mean = run.mean(loss(b, add_noise(b, sigma, sigma, cfg.start_image)) for b, sigma in fixed)
                    run.log(step, {clips.eval_name: mean} | stream_means(run, parts, clips.eval_name))
            if run.due(step, cfg.sample_every):
                with role.evaluating():
                    run.sample(step, sampler, clips.prompts)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
