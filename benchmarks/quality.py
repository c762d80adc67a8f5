"""Does each recipe learn? Trains the bundled toys, samples them with fixed seeds and judges the pixels.

    python -m benchmarks.quality              # every row but sampled, causal and streams, which need a GPU
    python -m benchmarks.quality toy lora

The exit status is 1 if a target is missed. To add a recipe, write a function that yields its lines and put it in ROWS.
"""

import resource
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
import tyro
from torch import Tensor

from benchmarks import (
    quality_causal,
    quality_controls,
    quality_dmd,
    quality_ltx2,
    quality_precision,
    quality_sampled,
    quality_streams,
)
from recipes import generate
from reeltune import ASSETS
from reeltune.common import data, distill, rng
from reeltune.common.errors import UserError
from reeltune.common.models import families
from reeltune.common.run import launch
from toy import clips, make, score, wan
from toy.score import Score

RECIPES = Path(__file__).resolve().parents[1] / "recipes"
LARGE = {"frames": 49, "size": 128}  # 13 x 8 x 8 tokens: 16 tiles
LARGE_FINE_TUNE = (
    "--full --steps 5000 --batch-size 48 --lr 3e-3 --warmup-steps 30 --betas 0.9 0.98 --timestep-sampling logit-normal "
    "--shift 4 --sample-every 0 --eval-every 0 --save-every 0"
)
LARGE_LORA = (
    "--steps 2500 --batch-size 32 --lr 3e-3 --warmup-steps 30 --betas 0.9 0.98 --timestep-sampling logit-normal "
    "--shift 4 --sample-every 0 --eval-every 0 --save-every 0"
)
SPARSE_AIDS = ("--sparse-neighbours", "--imitate-steps=250", "--sparsity-ramp=500")
SPARSE_TUNED = (
    "--sparse-neighbours --optimizer muon --lr 6e-3 --shift 8 --rank 64 --alpha 64 "
    "--lora-targets to_q to_k to_v to_out.0 ffn.net.0.proj ffn.net.2 proj_out time_proj linear_1 linear_2"
)
GPU_ROWS = ("sampled", "causal", "streams")


class Line(NamedTuple):
    what: str
    measured: object
    target: str = ""
    met: bool = True


@dataclass(frozen=True)
class Config:
    rows: tyro.conf.Positional[tuple[str, ...]] = ()
    """Which rows to measure. Default: all but `sampled`, `causal` and `streams`."""
    samples: int = 144
    """Clips in each score."""
    runs: Path | None = None
    """Keep the training runs here, and reuse those that are finished. Default: a temporary folder."""
    flags: str = ""
    """Added to every recipe's command, to try other settings: --flags="--lr 1e-3"."""
    assets: Path = ASSETS
    """The folder that holds the toys, to measure new ones."""


class Bench:
    def __init__(self, cfg: Config, folder: Path) -> None:
        self.cfg, self.folder = cfg, folder
        self.device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
        self.known, self.concept = clips.prompts(cfg.samples), clips.prompts(cfg.samples, (clips.CONCEPT,))
        self.wan, self.hunyuan = cfg.assets / "toy-wan", cfg.assets / "toy-hunyuan"

    def train(self, name: str, recipe: str, model: Path, *flags: str) -> Path:
        """Run a recipe as a user would, in a new process with an empty cache, and return its run folder."""
        output, log = self.folder / name, self.folder / f"{name}.log"
        how = "resumed" if output.exists() else "ran"
        paths = [f"--model={model}", f"--output={output}", f"--cache={self.folder / f'{name}-cache'}"]
        command = [sys.executable, str(RECIPES / f"{recipe}.py"), *paths, *flags, *shlex.split(self.cfg.flags)]
        start, used = time.monotonic(), _child_seconds()
        with log.open("w") as stream:
            if subprocess.run(command, stdout=stream, stderr=subprocess.STDOUT).returncode:
                raise UserError(f"{shlex.join(command)} failed:\n{log.read_text()[-2000:]}")
        seconds = f"{time.monotonic() - start:.0f} s, {_child_seconds() - used:.0f} CPU-seconds"
        print(f"     {name}: {recipe}.py {how} on {self.device} in {seconds}", flush=True)
        return output

    def stock(self, model: Path, prompts: list[clips.Prompt], lora: Path | None = None, **settings: int) -> Score:
        """Sample through diffusers' own pipeline, with a run's exported LoRA."""
        return Score.of(prompts, score.sample(score.open_pipeline(model, lora).to(self.device), prompts, **settings))

    def ours(self, run: Path, prompts: list[clips.Prompt], frames: int = clips.FRAMES, size: int = clips.SIZE) -> Score:
        """Sample a Wan run as generate.py does, for the methods that diffusers has no pipeline for."""
        _, spec, dits, timesteps = generate.build_all(generate.Config(prompt="", run=run))
        family = families.named(spec.family)
        sampler = family.Sampler(spec, *(dit.load_weights(self.device) for dit in dits.values()))
        if timesteps:
            sampler = distill.FewStepSampler(lambda sigma: dits[spec.component_at(sigma)], timesteps, sampler)
        captions = [prompt.caption for prompt in prompts]
        encoded = data.encode_prompts(
            family.Encoder(spec), self.device, captions, frames=frames, height=size, width=size
        )
        vae = wan.VAE.from_pretrained(spec.folder / "vae").to(self.device)

        def videos() -> Iterator[Tensor]:
            for first in range(0, len(encoded), batch := score.batch_size(self.device)):
                some = encoded[first : first + batch]  # the toy's captions are all equally long
                text = {name: torch.cat([one.conditioning[name] for one in some]) for name in some[0].conditioning}
                noise = rng.generator("quality", first)
                yield from wan.decode(vae, sampler(text, some[0].negative, some[0].latent_shape, noise))

        return Score.of(prompts, videos())


def _child_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def at_least(what: str, result: Score, share: float) -> Line:
    return Line(what, result, f"at least {share:.0%}", result.follows >= share)


def toy(bench: Bench) -> Iterator[Line]:
    result = bench.stock(bench.wan, bench.known)
    yield at_least("known prompts", result, 0.9)
    true = score.truth(clips.prompts(960)).free_choices()
    for name, values in result.free_choices().items():
        spread, offset = values.std() / true[name].std(), (values.mean() - true[name].mean()) / true[name].std()
        measured = (
            f"{values.mean():.2f} ± {values.std():.2f}; the data's {true[name].mean():.2f} ± {true[name].std():.2f}"
        )
        met = bool(0.8 <= spread <= 1.25 and offset.abs() <= 0.5)
        yield Line(name, measured, "0.8 to 1.25 times the spread, mean within half of it", met)
    yield at_least("stills", bench.stock(bench.wan, clips.prompts(bench.cfg.samples, still=True), frames=1), 0.9)
    yield at_least("49x128x128", bench.stock(bench.wan, bench.known, None, **LARGE), 0.9)


def _learns_concept(bench: Bench, name: str, recipe: str, model: Path) -> Iterator[Line]:
    before = bench.stock(model, bench.concept)
    yield Line("concept before", before, "under 10%", before.follows < 0.1)
    yield at_least("concept after", bench.stock(model, bench.concept, bench.train(name, recipe, model) / "lora"), 0.8)


def lora(bench: Bench) -> Iterator[Line]:
    yield from _learns_concept(bench, "lora", "wan_lora", bench.wan)


def hunyuan(bench: Bench) -> Iterator[Line]:
    yield Line("known prompts", bench.stock(bench.hunyuan, bench.known))
    yield from _learns_concept(bench, "hunyuan", "hunyuan_lora", bench.hunyuan)


def ltx2(bench: Bench) -> Iterator[Line]:
    return (Line(*row) for row in quality_ltx2.lines(bench))


def experts(bench: Bench) -> Iterator[Line]:
    run = bench.train("experts", "wan22_moe_low_high_noise", bench.wan)
    yield at_least("concept after", bench.stock(bench.wan, bench.concept, run / "lora"), 0.8)


def large_fine_tune(bench: Bench, name: str, *flags: str, settings: str = LARGE_FINE_TUNE) -> Score:
    """Learn the concept at a size where sparse attention has tiles to choose among."""
    folder, frames, size = bench.folder / "large-clips", LARGE["frames"], LARGE["size"]
    if not folder.exists():
        make.write_demo(folder, **LARGE)
    shared = f"--frames {frames} --height {size} --width {size} {settings}"
    run = bench.train(name, "wan_lora", bench.wan, f"--data={folder}", *shared.split(), *flags)
    return bench.ours(run, bench.concept, **LARGE)


def sparse(bench: Bench) -> Iterator[Line]:
    dense = large_fine_tune(bench, "dense")
    yield at_least("dense, 49x128x128", dense, 0.8)
    yield at_least("sparsity 0.75", large_fine_tune(bench, "sparse", "--sparsity=0.75"), dense.follows - 0.05)


def sparse_lora(bench: Bench) -> Iterator[Line]:
    dense = large_fine_tune(bench, "dense-lora", settings=LARGE_LORA)
    yield at_least("dense, 49x128x128", dense, 0.8)
    yield Line("sparsity 0.75 alone", large_fine_tune(bench, "plain-lora", "--sparsity=0.75", settings=LARGE_LORA))
    for number, aid in enumerate(SPARSE_AIDS):
        helped = large_fine_tune(bench, f"sparse-lora-{number}", "--sparsity=0.75", aid, settings=LARGE_LORA)
        yield at_least(f"sparsity 0.75 with {aid}", helped, dense.follows - 0.05)
    tuned = large_fine_tune(bench, "tuned-lora", "--sparsity=0.75", *SPARSE_TUNED.split(), settings=LARGE_LORA)
    yield at_least("sparsity 0.75, tuned", tuned, dense.follows - 0.05)


def sampled(bench: Bench) -> Iterator[Line]:
    return (Line(*line) for line in quality_sampled.lines(bench))


def dmd(bench: Bench) -> Iterator[Line]:
    return (Line(*line) for line in quality_dmd.lines(bench))


def precision(bench: Bench) -> Iterator[Line]:
    yield from (at_least(*line) for line in quality_precision.lines(bench))


def masks(bench: Bench) -> Iterator[Line]:
    return (Line(*row) for row in quality_controls.masks(bench))


def preservation(bench: Bench) -> Iterator[Line]:
    return (Line(*row) for row in quality_controls.preservation(bench))


def causal(bench: Bench) -> Iterator[Line]:
    return (Line(*row) for row in quality_causal.causal(bench))


def streams(bench: Bench) -> Iterator[Line]:
    return (Line(*row) for row in quality_streams.streams(bench))


ROWS: dict[str, Callable[[Bench], Iterator[Line]]] = {
    row.__name__: row
    for row in (
        toy,
        lora,
        hunyuan,
        ltx2,
        experts,
        masks,
        preservation,
        sparse,
        sparse_lora,
        sampled,
        dmd,
        precision,
        causal,
        streams,
    )
}


def main(cfg: Config) -> None:
    if unknown := [name for name in cfg.rows if name not in ROWS]:
        raise UserError(f"There is no row named {unknown[0]}. Choose from: {', '.join(ROWS)}.")
    if cfg.samples < 2:
        raise UserError(f"--samples is {cfg.samples}; it must be 2 or more.")
    missed = 0
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(cfg, cfg.runs or Path(scratch))
        bench.folder.mkdir(parents=True, exist_ok=True)
        for name in cfg.rows or [name for name in ROWS if name not in GPU_ROWS]:
            for what, measured, target, met in ROWS[name](bench):
                verdict = ("ok" if met else "MISS") if target else ""
                print(f"{verdict:<4} {name}, {what}: {measured}" + (f"  [{target}]" if target else ""), flush=True)
                missed += not met
    if missed:
        sys.exit(1)


if __name__ == "__main__":
    launch(main, Config)
