"""The LTX-2 row of `benchmarks.quality`: a LoRA teaches the toy a new shape and its new pitch."""

import json
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

from reeltune.common import rng
from reeltune.common.models.ltx2 import sampling
from toy import clips, score, tones
from toy.score import Score

if TYPE_CHECKING:
    from benchmarks.quality import Bench


def sample(pipeline: Any, prompts: list[clips.Prompt], seed: str = "quality") -> tuple[Score, float]:
    """Through the stock pipeline, at the toy's settings: the frames' score, and the share with the right pitch."""
    hints = json.loads((Path(pipeline.name_or_path) / "reeltune.json").read_text())
    guidance, videos, pitches = hints["guidance"], [], []
    scales = {"guidance_scale": guidance, "audio_guidance_scale": 1 + sampling.AUDIO_GUIDANCE * (guidance - 1)}
    scales |= {"modality_scale": guidance, "audio_modality_scale": guidance, "stg_scale": 0, "audio_stg_scale": 0}
    for first in range(0, len(prompts), batch := score.batch_size(pipeline.device)):
        captions = [prompt.caption for prompt in prompts[first : first + batch]]
        made = pipeline(
            prompt=captions,
            height=clips.SIZE,
            width=clips.SIZE,
            num_frames=clips.FRAMES,
            frame_rate=clips.FPS,
            num_inference_steps=hints["sample_steps"],
            max_sequence_length=pipeline.tokenizer.model_max_length,
            generator=[rng.generator(seed, first + i) for i in range(len(captions))],
            output_type="pt",
            **scales,
        )
        videos += (made.frames.permute(0, 1, 3, 4, 2) * 255).round().byte().cpu()
        pitches += [tones.judge(sound, pipeline.vocoder.config.output_sampling_rate) for sound in made.audio]
    right = fmean(pitch == tones.pitch_of(prompt) for prompt, pitch in zip(prompts, pitches, strict=True))
    return Score.of(prompts, videos), right


def lines(bench: "Bench") -> Iterator[tuple[str, object, str, bool]]:
    """Each line's name, measurement and target, and whether it is met."""
    model = bench.cfg.assets / "toy-ltx2"
    base = score.open_pipeline(model).to(bench.device)
    seen, heard = sample(base, bench.known)
    yield "toy LTX-2, known shapes", seen, "", True
    yield "toy LTX-2, their pitches", f"{heard:.0%}", "at least 80%", heard >= 0.8
    seen, heard = sample(base, bench.concept)
    yield "LTX-2 before, the new shape", f"{seen.right('shape'):.0%}", "under 10%", seen.right("shape") < 0.1
    yield "LTX-2 before, its pitch", f"{heard:.0%}", "under 10%", heard < 0.1

    run = bench.train("ltx2-lora", "ltx2_lora", model, "--sample-every=0")
    seen, heard = sample(score.open_pipeline(model, run / "lora").to(bench.device), bench.concept)
    yield "LTX-2 LoRA, the new shape", f"{seen.right('shape'):.0%}", "at least 80%", seen.right("shape") >= 0.8
    yield "LTX-2 LoRA, its pitch", f"{heard:.0%}", "at least 80%", heard >= 0.8
    yield "LTX-2 LoRA, the whole prompt", seen, "", True
