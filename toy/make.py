"""Makes a bundled toy from nothing. Each stage leaves its result in --work, and is skipped when that is there.

python -m toy.make wan        # minutes on a GPU
python -m toy.make hunyuan
python -m toy.make demo       # the demo clips; seconds on a CPU
"""

import importlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, Literal

import pyarrow as pa
import torch
import tyro
from diffusers import AutoModel

from reeltune import ASSETS
from reeltune.common import console, data, files, rng
from reeltune.common.run import cli
from toy import clips, vae

DEMO_CLIPS = 48
PRETRAINING = (
    "--full --lr-schedule cosine --warmup-steps 100 --betas 0.9 0.98 --max-grad-norm 0.1 --precision fp32 "
    "--sample-every 0 --eval-every 0 --save-every 1000"
)


@dataclass(frozen=True)
class Config:
    what: tyro.conf.Positional[Literal["wan", "hunyuan", "demo"]]
    work: Path = Path("runs/toy")
    """Holds each family's VAE, latents and training run."""
    assets: Path = ASSETS
    """Where the result goes."""
    seed: int = 0
    vae_steps: int = 6000
    vae_seconds: float = 3600
    """Train the VAE for fewer steps if they would take longer than this."""
    steps: int = 6000
    """The transformer's."""
    batch_size: int = 256
    lr: float = 2e-3
    data_share: float = 1.0
    """Make only this share of the training clips, for a trial."""


def main(cfg: Config) -> None:
    if cfg.what == "demo":
        write_demo(cfg.assets / "demo", cfg.seed)
        return
    family, work = importlib.import_module(f"toy.{cfg.what}"), cfg.work / cfg.what
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if not (work / "vae").exists():
        torch.manual_seed(cfg.seed)
        codec = family.Codec()
        vae.train(codec, cfg.vae_steps, cfg.vae_seconds, cfg.seed, device)
        with files.atomic(work / "vae") as draft:
            codec.finish().save_pretrained(draft)
    if not (work / "untrained").exists():
        torch.manual_seed(cfg.seed)
        with files.atomic(work / "untrained") as draft:
            family.pipeline(family.VAE.from_pretrained(work / "vae")).save_pretrained(draft)
            write_hints(draft, family, defaults={})
    if not (work / "latents.arrow").exists():
        write_latents(work / "latents.arrow", family, family.VAE.from_pretrained(work / "vae").to(device), cfg)

    recipe = importlib.import_module(f"recipes.{family.RECIPE}")
    flags = f"{PRETRAINING} {family.TRAINING_FLAGS} --steps {cfg.steps} --batch-size {cfg.batch_size} --lr {cfg.lr}"
    paths = {"model": "untrained", "data": "latents.arrow", "output": "run", "cache": "cache"}
    arguments = [*flags.split(), f"--seed={cfg.seed}", *(f"--{flag}={work / name}" for flag, name in paths.items())]
    recipe.main(cli.parse(recipe.Config, arguments))
    ship(work / "untrained", work / "run" / "model" / "transformer", cfg.assets / f"toy-{cfg.what}", family)


def write_demo(folder: Path, seed: int) -> None:
    prompts = clips.prompts(DEMO_CLIPS, (clips.CONCEPT,))
    videos = clips.render(clips.stage(prompts, clips.FRAMES, clips.SIZE, rng.generator(seed, "demo")))
    with files.atomic(folder) as draft:
        for number, (prompt, video) in enumerate(zip(prompts, videos, strict=True)):
            data.write_video(draft / f"{number:02d}.mp4", video, clips.FPS)
            (draft / f"{number:02d}.txt").write_text(f"{prompt.caption}\n")


def write_hints(folder: Path, family: ModuleType, defaults: dict[str, Any]) -> None:
    size = {"fps": clips.FPS, "height": clips.SIZE, "width": clips.SIZE, "frames": clips.FRAMES}
    hints = {"version": 1, **size, **family.HINTS, "defaults": defaults}
    (folder / "reeltune.json").write_text(json.dumps(hints, indent=2) + "\n")


@torch.no_grad()
def write_latents(path: Path, family: ModuleType, trained_vae: Any, cfg: Config) -> None:
    """Encode the transformer's clips in large batches, into a table that --data reads."""
    rows = []
    for count, frames, size in family.TRAINING_CLIPS:
        prompts = clips.prompts(max(1, round(count * cfg.data_share)), still=frames == 1)
        batch = max(1, min(256, 2**25 // (frames * size**2)))
        for first in range(0, len(prompts), batch):
            some = prompts[first : first + batch]
            scenes = clips.stage(some, frames, size, rng.generator(cfg.seed, frames, size, first))
            latents = family.encode(trained_vae, vae.to_pixels(clips.render(scenes.to(trained_vae.device))))
            rows += [
                {"caption": prompt.caption, "latents_bytes": array.tobytes(), "latents_shape": list(array.shape)}
                for prompt, array in zip(some, latents.cpu().numpy(), strict=True)
            ]
    table = pa.Table.from_pylist(rows)
    with files.atomic(path) as draft, pa.ipc.new_stream(str(draft), table.schema) as writer:
        writer.write_table(table)


def ship(untrained: Path, transformer: Path, folder: Path, family: ModuleType) -> None:
    """Put the pipeline together, with the transformer stored in fp16 to keep the repository small."""
    with files.atomic(folder) as draft:
        shutil.copytree(untrained, draft, ignore=shutil.ignore_patterns("transformer"))
        torch.nn.Module.half(AutoModel.from_pretrained(transformer)).save_pretrained(draft / "transformer")
        for config in draft.glob("*/config.json"):  # diffusers notes where it last loaded a model from
            entries = {key: value for key, value in json.loads(config.read_text()).items() if key != "_name_or_path"}
            config.write_text(json.dumps(entries, indent=2) + "\n")
        write_hints(draft, family, family.DEFAULTS)
    console.say(f"Wrote {folder}. benchmarks/quality.py measures it.")


if __name__ == "__main__":
    cli.launch(main, Config)
