"""Samples a toy through a stock diffusers pipeline, and sums up what the judge sees."""

import copy
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from diffusers import DiffusionPipeline
from torch import Tensor

from reeltune.common import rng
from toy import clips
from toy.judge import Verdict, judge

LORA_FILE = "pytorch_lora_weights.safetensors"
EXPERT_BOUNDARY = 0.875  # Wan 2.2 T2V-A14B's


@dataclass(frozen=True)
class Score:
    prompts: list[clips.Prompt]
    verdicts: list[Verdict]

    @classmethod
    def of(cls, prompts: list[clips.Prompt], videos: Iterable[Tensor]) -> "Score":
        return cls(prompts, [judge(video) for video in videos])

    @property
    def follows(self) -> float:
        """The share of clips that are sharp and have the right colour, shape and direction."""
        return fmean(verdict.follows(prompt) for prompt, verdict in self._pairs())

    def right(self, word: str) -> float:
        """The share of clips with the right `colour`, `shape` or `direction`."""
        return fmean(getattr(verdict, word) == getattr(prompt, word) for prompt, verdict in self._pairs())

    @property
    def sharpness(self) -> float:
        return fmean(verdict.sharpness for verdict in self.verdicts)

    def free_choices(self, size: int = clips.SIZE) -> dict[str, Tensor]:
        """What a caption leaves open, for each clip: the start along its direction and across it, and the speed."""
        heading = torch.tensor([clips.DIRECTIONS[prompt.direction or "right"] for prompt in self.prompts])
        start = torch.tensor([verdict.start for verdict in self.verdicts]) - size / 2
        return {
            "start along": (start * heading).sum(1),
            "start across": (start * heading.flip(1).abs()).sum(1),
            "speed": torch.tensor([verdict.speed for verdict in self.verdicts]),
        }

    def __str__(self) -> str:
        words = ", ".join(f"{word} {self.right(word):.0%}" for word in ("colour", "shape", "direction"))
        return f"follows {self.follows:.0%} of {len(self.prompts)} ({words}), sharpness {self.sharpness:.2f}"

    def _pairs(self) -> Iterator[tuple[clips.Prompt, Verdict]]:
        return zip(self.prompts, self.verdicts, strict=True)


def truth(prompts: list[clips.Prompt], frames: int = clips.FRAMES, size: int = clips.SIZE) -> Score:
    """The score of clips from the generator itself."""
    scenes = (clips.stage([prompt], frames, size, rng.generator("truth", i)) for i, prompt in enumerate(prompts))
    return Score.of(prompts, (clips.render(scene)[0] for scene in scenes))


def open_pipeline(model: Path, lora: Path | None = None) -> Any:
    """`lora` is a run's folder of that name. If it has two experts' files, the toy serves as both."""
    pipeline = DiffusionPipeline.from_pretrained(model)
    if lora and (lora / "high_noise").is_dir():
        parts = pipeline.components | {"transformer_2": copy.deepcopy(pipeline.transformer)}
        pipeline = type(pipeline)(**parts, boundary_ratio=EXPERT_BOUNDARY)
        pipeline.register_to_config(_name_or_path=model)
        pipeline.load_lora_weights(lora / "high_noise" / LORA_FILE, "high_noise")
        pipeline.load_lora_weights(lora / "low_noise" / LORA_FILE, "low_noise", load_into_transformer_2=True)
    elif lora:
        pipeline.load_lora_weights(lora / LORA_FILE)
    pipeline.set_progress_bar_config(disable=True)
    return pipeline


def batch_size(device: torch.device) -> int:
    return 48 if device.type == "cuda" else 4


def sample(
    pipeline: Any,
    prompts: list[clips.Prompt],
    frames: int = clips.FRAMES,
    size: int = clips.SIZE,
    steps: int | None = None,
    guidance: float | None = None,
) -> Iterator[Tensor]:
    """A uint8 clip [frames, height, width, 3] for each prompt, whose noise depends on its index alone.

    The steps and the guidance default to those in the toy's reeltune.json.
    """
    hints = json.loads((Path(pipeline.name_or_path) / "reeltune.json").read_text())
    for first in range(0, len(prompts), batch := batch_size(pipeline.device)):
        captions = [prompt.caption for prompt in prompts[first : first + batch]]
        videos = pipeline(
            prompt=captions,
            height=size,
            width=size,
            num_frames=frames,
            num_inference_steps=steps or hints["sample_steps"],
            guidance_scale=guidance or hints["guidance"],
            generator=[rng.generator("quality", first + i) for i in range(len(captions))],
            output_type="pt",
        ).frames
        yield from (videos.permute(0, 1, 3, 4, 2) * 255).round().byte().cpu()
