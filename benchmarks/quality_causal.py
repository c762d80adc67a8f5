"""The causal rows of benchmarks/quality.py: the toy's stages, streamed for four times their training length.

It needs a GPU: on a CPU the training would take hours.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import torch
from diffusers import AutoencoderKLWan
from torch import Tensor

from recipes import generate
from reeltune import ASSETS
from reeltune.common import files, rng
from reeltune.common.causal import shots
from reeltune.common.causal.conditioning import make_conditioning
from reeltune.common.causal.kv_cache import Window
from reeltune.common.causal.stream import CausalSampler, StreamingConfig
from reeltune.common.models import wan
from toy import clips, score, vae
from toy import wan as toy_wan
from toy.judge import judge
from toy.score import Score

BLOCK, BLOCKS = 3, 3
"""A training clip has 33 frames."""
SCENES = 12288
MAX_STEP, MAX_SPEED_CHANGE = 3.5, 0.3
"""In pixels a frame. True speeds lie between 1 and 2."""

EVERY_STAGE = "--full --batch-size 128 --sample-every 0 --eval-every 0 --save-every 0"
TEACHING = "--shift 5 --caption-dropout 0.1 --betas 0.9 0.98 --max-grad-norm 0.1 --warmup-steps 30"
STAGES = {
    # A thousand steps keep the shape in its place. It takes several thousand, at a high rate, to keep its speed.
    "start": (None, f"{TEACHING} --steps 3097 --lr 5e-3 --lr-schedule constant"),
    "teacher": ("start", f"{TEACHING} --steps 2800 --lr 4e-3"),
    "without-recycling": ("teacher", f"{TEACHING} --steps 300 --lr 5e-4"),
    "with-recycling": ("teacher", f"{TEACHING} --steps 300 --lr 5e-4 --error-recycling --error-buckets 10"),
    "consistency": ("teacher", "--stage consistency --steps 400"),
    "student": ("consistency", "--stage dmd --steps 100 --batch-size 64 --critic-lr 5e-4"),
}
"""Each run's --init and flags."""

TWO_BLOCKS = Window(2 * BLOCK)
"""Under the default window of three, the toy's speed wanders beyond the training length. Drift is judged under both."""

Row = tuple[str, object, str, bool]
"""What is measured, the figure, any target, and whether it is met."""


def first_frame(block: int) -> int:
    return max(0, 4 * BLOCK * block - 3)


@torch.no_grad()
def write_scenes(
    path: Path, model: Path, device: torch.device, count: int = SCENES, blocks: int = BLOCKS, with_cuts: bool = True
) -> None:
    """Latents of the toy's clips, a row for each shot. With `with_cuts`, a third of them have a cut.

    Half of the cuts lead to another prompt. The others skip ahead on the same path, where the shape may be anywhere and
    may have turned: a stream's window shows such a gap after its sink.
    """
    codec, draws, rows = AutoencoderKLWan.from_pretrained(model / "vae").to(device), rng.generator("scenes"), []
    every = clips.prompts(48)
    cuts = [block for cut in range(1, blocks) for block in (blocks, cut, blocks)] if with_cuts else [blocks]
    chunk = 256 if device.type == "cuda" else 16
    for first in range(0, count, chunk):
        size, cut = min(chunk, count - first), cuts[first // chunk % len(cuts)]
        picks = torch.randint(len(every), (2, size), generator=draws)
        picks[1, ::2] = picks[0, ::2]
        wanted = [[every[n] for n in row] for row in picks.tolist()]
        before, after = (clips.stage(some, 4 * clips.FRAMES, clips.SIZE, draws) for some in wanted)
        edge, skips = first_frame(cut), torch.randint(clips.FRAMES, 3 * clips.FRAMES, (size,), generator=draws)
        for n in range(0, size, 2):
            after.centre[n] = before.centre[n].roll(-int(skips[n]), 0)
        shown = (
            replace(before, centre=before.centre[:, :edge]),
            replace(after, centre=after.centre[:, : first_frame(blocks) - edge]),
        )
        videos = torch.cat([clips.render(scenes.to(device)) for scenes in shown], 1)
        latents = toy_wan.encode(codec, vae.to_pixels(videos)).cpu()
        for shot, (some, parts) in enumerate(zip(wanted, latents.tensor_split([BLOCK * cut], 2), strict=True)):
            rows += [
                {"scene_id": str(first + n), "shot": shot, "caption": prompt.caption}
                | {"latents_bytes": part.tobytes(), "latents_shape": list(part.shape)}
                for n, (prompt, part) in enumerate(zip(some, parts.numpy(), strict=True))
                if part.size
            ]
    table = pa.Table.from_pylist(rows)
    with files.atomic(path) as draft, pa.ipc.new_stream(str(draft), table.schema) as writer:
        writer.write_table(table)


class Streamer:
    """Samples a run as generate.py does, but many videos at once and in fp32."""

    def __init__(self, run: Path, device: torch.device) -> None:
        cfg, self.spec, dits, _ = generate.build_all(generate.Config(prompt="", run=run))
        dit = dits["transformer"]
        streaming = StreamingConfig.from_metadata(generate.metadata_of(cfg, dit))
        assert streaming is not None and isinstance(dit, wan.WanTransformer)
        self.streaming, self.dit = streaming, dit.configure(device, torch.float32).load_weights(device)
        captions = [prompt.caption for prompt in clips.prompts(48)]
        captions += [streaming.scene_cut_prefix + caption for caption in captions] + [""]
        with wan.Encoder(self.spec).text(device) as encode:
            self.text = {caption: found["text"] for caption, found in zip(captions, encode(captions), strict=True)}

    def __call__(self, videos: Sequence[Sequence[clips.Prompt]], blocks: int, window: Window | None = None) -> Tensor:
        """uint8 [videos, frames, height, width, 3], where each of a video's prompts lasts for `blocks`."""
        streaming, total = self.streaming, blocks * len(videos[0])
        by_video = [
            shots.block_captions([(p.caption, blocks) for p in prompts], total, streaming.scene_cut_prefix)
            for prompts in videos
        ]
        conditioning = make_conditioning(
            (BLOCK,) * total, [captions for captions, _ in by_video], self.text.__getitem__
        )
        sampler = CausalSampler(self.spec, self.dit, replace(streaming, window=window or streaming.window), graphs=True)
        shape, negative = self.spec.latent_shape(1, clips.SIZE, clips.SIZE), {"text": self.text[""][None]}
        latents = sampler.blocks(replace(conditioning, cuts=by_video[0][1]), negative, shape, rng.generator("quality"))
        return torch.cat(list(sampler.frames(latents)), 1)


class Continuity(NamedTuple):
    """Shares of clips, judged at every boundary between blocks."""

    position: float
    """The shape does not jump."""
    both: float
    """Nor does its speed change, from the eight frames before to the eight after."""
    boundaries: float
    """The share of single boundaries at which both hold."""

    def __str__(self) -> str:
        return f"{self.both:.0%} (in position alone, {self.position:.0%}; of single boundaries, {self.boundaries:.0%})"


def continuous(videos: Tensor) -> Continuity:
    paint = (videos.float() - torch.tensor(clips.BACKGROUND, device=videos.device)).norm(dim=-1)
    mass = (paint / paint.amax((2, 3), keepdim=True).clamp(min=1e-6) - 0.3).clamp(min=1e-9)
    places = torch.arange(clips.SIZE, device=videos.device)
    centres = torch.stack([(mass.sum(axis) * places).sum(2) for axis in (2, 3)], 2) / mass.sum((2, 3))[..., None]
    steps = centres.diff(dim=1).norm(dim=2)  # step n leads to frame n + 1
    positions, speeds = [], []
    for edge in range(first_frame(1), videos.shape[1], 4 * BLOCK):
        before, after = steps[:, edge - 9 : edge - 1].median(1).values, steps[:, edge : edge + 8].median(1).values
        positions.append(steps[:, edge - 2 : edge + 3].amax(1) <= MAX_STEP)
        speeds.append(((before - after).abs() <= MAX_SPEED_CHANGE) & (after >= 0.5))  # standing still does not count
    position = torch.stack(positions)
    both = position & torch.stack(speeds)
    return Continuity(*(holds.float().mean().item() for holds in (position.all(0), both.all(0), both)))


def scored(prompts: Sequence[clips.Prompt], videos: Tensor) -> Score:
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return Score(list(prompts), list(pool.map(judge, videos.cpu())))


def keeps(prompts: Sequence[clips.Prompt], videos: Tensor) -> Tensor:
    """For each clip, whether it has its prompt's colour and shape in every stretch of a training clip's length."""
    stretches = videos.tensor_split(max(1, videos.shape[1] // clips.FRAMES), 1)
    by_clip = zip(*(scored(prompts, stretch).verdicts for stretch in stretches), strict=True)
    return torch.tensor(
        [
            all((verdict.colour, verdict.shape) == (prompt.colour, prompt.shape) for verdict in verdicts)
            for prompt, verdicts in zip(prompts, by_clip, strict=True)
        ]
    )


@dataclass(frozen=True)
class Measured:
    """Measurements of streams four times as long as a training clip."""

    short: Score
    """The score of their first 33 frames."""
    last: Score
    kept: float
    continuous: Continuity
    continuous_throughout: Continuity

    @classmethod
    def of(cls, stream: Streamer, prompts: list[clips.Prompt], window: Window | None = None) -> "Measured":
        videos = stream([[prompt] for prompt in prompts], 4 * BLOCKS, window)
        short, last, kept = videos[:, : clips.FRAMES], videos[:, -clips.FRAMES :], keeps(prompts, videos).float().mean()
        return cls(scored(prompts, short), scored(prompts, last), kept.item(), continuous(short), continuous(videos))

    @property
    def drift(self) -> str:
        first, last = (score.free_choices()["speed"] for score in (self.short, self.last))
        return (
            f"{self.kept:.0%} keep colour and shape; continuous at all 11 boundaries: {self.continuous_throughout}; "
            f"speed ends {(last - first).abs().mean():.2f} pixels a frame from its start; "
            f"sharpness goes from {self.short.sharpness:.2f} to {self.last.sharpness:.2f}"
        )


def switches(stream: Streamer, prompts: list[clips.Prompt]) -> float:
    """The share of streams that show one prompt and then, from a latent frame after the cut on, another."""
    known = clips.prompts(48)
    others = [[o for o in known if o.colour != p.colour and o.shape != p.shape][n % 24] for n, p in enumerate(prompts)]
    videos, cut = stream(list(zip(prompts, others, strict=True)), BLOCKS), first_frame(BLOCKS)
    return (keeps(prompts, videos[:, :cut]) & keeps(others, videos[:, cut + 4 :])).float().mean().item()


def judged(name: str, stream: Streamer, prompts: list[clips.Prompt], targets: bool) -> Iterator[Row]:
    def at_least(what: str, figure: object, share: float) -> Row:
        return f"{name}, {what}", figure, "at least 80%" * targets, share >= 0.8 or not targets

    found = Measured.of(stream, prompts)
    yield at_least("prompts", found.short, found.short.follows)
    yield at_least("continuous across blocks", found.continuous, found.continuous.both)
    if targets:
        blind = continuous(stream([[prompt] for prompt in prompts], BLOCKS, Window(BLOCK)))
        yield f"{name}, continuous with the cache emptied", blind, "under 20%", blind.position < 0.2
        yield at_least("colour and shape over 4 times the length", f"{found.kept:.0%}", found.kept)
        yield at_least("prompt switch", f"{(share := switches(stream, prompts)):.0%}", share)
    yield f"{name}, drift", found.drift, "", True
    yield f"{name}, drift with a window of two blocks", Measured.of(stream, prompts, TWO_BLOCKS).drift, "", True


def train(bench: Any, name: str) -> Path:
    """Train one of `STAGES`, after the one that it starts from."""
    (init, flags), scenes = STAGES[name], bench.folder / "scenes.arrow"
    if not scenes.exists():
        write_scenes(scenes, bench.wan, bench.device)
    paths = [f"--data={ASSETS / 'demo-prompts.txt' if name == 'student' else scenes}"]
    paths += [f"--init={bench.folder / f'causal-{init}'}"] if init else []
    return bench.train(f"causal-{name}", "causal_forcing", bench.wan, *f"{EVERY_STAGE} {flags}".split(), *paths)


def causal(bench: Any) -> Iterator[Row]:
    whole = score.sample(score.open_pipeline(bench.wan).to(bench.device), bench.known)
    yield "the bidirectional toy, continuous at the same frames", continuous(torch.stack(list(whole))), "", True
    for name in STAGES:
        run = train(bench, name)
        if name != "start":
            yield from judged(name, Streamer(run, bench.device), bench.known, targets=name in ("teacher", "student"))
