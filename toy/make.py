"""Makes a bundled toy from nothing. Each stage leaves its result in --work, and is skipped when that is there.

python -m toy.make wan        # minutes on a GPU
python -m toy.make hunyuan
python -m toy.make demo       # the demo clips; seconds on a CPU
python -m toy.make hints      # only each toy's reeltune.json, after a change to its DEFAULTS
"""

import importlib
import json
import shlex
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
from toy import clips, hunyuan, ltx2, vae, wan

FAMILIES: dict[str, ModuleType] = {"wan": wan, "hunyuan": hunyuan}
DEMO_CLIPS = 48
CLIP_SETS = {"clips": (6144, clips.FRAMES, clips.SIZE), "stills": (256, 1, clips.SIZE), "large": (1536, 49, 128)}
"""What the transformers learn from: count, frames and size."""
PRETRAINING = (
    "--full --shift 5 --lr-schedule cosine --warmup-steps 100 --betas 0.9 0.98 --max-grad-norm 0.1 "
    "--sample-every 0 --eval-every 0 --save-every 2000"
)


@dataclass(frozen=True)
class Config:
    what: tyro.conf.Positional[Literal["wan", "hunyuan", "demo", "hints"]]
    work: Path = Path("runs/toy")
    """Holds each family's VAE, latents and training runs."""
    assets: Path = ASSETS
    """Where the result goes."""
    seed: int = 0
    vae_steps: int = 2000
    data_share: float = 1.0
    """Make only this share of the training clips, for a trial."""
    flags: str = ""
    """Added to the recipe's flags in every stage: --flags="--steps 10 --batch-size 2"."""


def main(cfg: Config) -> None:
    if cfg.what == "demo":
        write_demo(cfg.assets / "demo", cfg.seed)
    elif cfg.what == "hints":
        for name, family in (FAMILIES | {"ltx2": ltx2}).items():
            if (cfg.assets / f"toy-{name}").is_dir():
                write_hints(cfg.assets / f"toy-{name}", family, family.DEFAULTS)
    else:
        make_toy(cfg, FAMILIES[cfg.what], cfg.work / cfg.what)


def make_toy(cfg: Config, family: ModuleType, work: Path) -> None:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    if not (work / "vae").exists():
        torch.manual_seed(cfg.seed)
        codec = family.Codec()
        vae.train(codec, cfg.vae_steps, cfg.seed, device)
        with files.atomic(work / "vae") as draft:
            codec.finish().save_pretrained(draft)
    model = work / "untrained"
    if not model.exists():
        torch.manual_seed(cfg.seed)
        with files.atomic(model) as draft:
            family.pipeline(family.VAE.from_pretrained(work / "vae")).save_pretrained(draft)
            write_hints(draft, family, defaults={})

    recipe = importlib.import_module(f"recipes.{family.RECIPE}")
    for number, (repeats, flags) in enumerate(family.STAGES, 1):
        tables, output = [work / f"{name}.arrow" for name in repeats], work / f"stage-{number}"
        for table in tables:
            if not table.exists():
                write_latents(table, family, family.VAE.from_pretrained(work / "vae").to(device), cfg)
        arguments = [f"--model={model}", f"--output={output}", f"--cache={work / 'cache'}", f"--seed={cfg.seed}"]
        arguments += ["--data", *map(str, tables), "--repeats", *map(str, repeats.values())]
        recipe.main(cli.parse(recipe.Config, [*arguments, *shlex.split(f"{PRETRAINING} {flags} {cfg.flags}")]))
        model = output / "model"
    ship(work / "untrained", model / "transformer", cfg.assets / f"toy-{cfg.what}", family)


def write_demo(folder: Path, seed: int = 0, frames: int = clips.FRAMES, size: int = clips.SIZE) -> None:
    prompts = clips.prompts(DEMO_CLIPS, (clips.CONCEPT,))
    videos = clips.render(clips.stage(prompts, frames, size, rng.generator(seed, "demo")))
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
    count, frames, size = CLIP_SETS[path.stem]
    prompts = clips.prompts(max(1, round(count * cfg.data_share)), still=frames == 1)
    rows = []
    for first in range(0, len(prompts), batch := min(128, 2**25 // (frames * size**2))):
        some = prompts[first : first + batch]
        scenes = clips.stage(some, frames, size, rng.generator(cfg.seed, path.stem, first))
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
        torch.nn.Module.half(AutoModel.from_pretrained(str(transformer))).save_pretrained(draft / "transformer")
        for config in draft.glob("*/config.json"):  # diffusers notes where it last loaded a model from
            entries = {key: value for key, value in json.loads(config.read_text()).items() if key != "_name_or_path"}
            config.write_text(json.dumps(entries, indent=2) + "\n")
        write_hints(draft, family, family.DEFAULTS)
    console.say(f"Wrote {folder}. benchmarks/quality.py measures it.")


if __name__ == "__main__":
    cli.launch(main, Config)
