"""The `sampled` row of benchmarks/quality.py: a LoRA learns the new shape as well with --attention-backward.

At 49x128x128 the toy has 832 tokens, which `small_tiles.py` cuts into 104 tiles.
"""

import json
from collections.abc import Iterator
from itertools import groupby
from statistics import fmean
from typing import Any, NamedTuple

from toy import make

SIZE = {"frames": 49, "size": 128}
FLAGS = "--frames 49 --height 128 --width 128 --steps 600 --holdout 8 --eval-every 600 --sample-every 0 --save-every 0"
SEEDS = (2, 3, 4)
KINDS = {
    "exact": "--edge 2",
    "quarter": "--edge 2 --attention-backward 0.25",
    "control": "--edge 0",
    "auto": "--edge 2 --attention-backward auto",
}


class Outcome(NamedTuple):
    loss: float
    """On the held-out clips."""
    follows: float
    """Through stock diffusers."""
    shares: list[tuple[float, float]]
    """Each share that the run used, in order, with the added variance that auto measured."""


def trained(bench: Any, kind: str, seed: int) -> Outcome:
    if not (folder := bench.folder / "large-clips").exists():
        make.write_demo(folder, **SIZE)
    flags = f"--recipe wan_lora {KINDS[kind]} {FLAGS} --seed {seed}".split()
    run = bench.train(f"sampled-{kind}-{seed}", "../benchmarks/small_tiles", bench.wan, f"--data={folder}", *flags)
    steps = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    shares = [pair for pair, _ in groupby((s.get("attention_share", 1), s.get("added_variance", 0)) for s in steps)]
    return Outcome(steps[-1]["val_loss"], bench.stock(bench.wan, bench.concept, run / "lora", **SIZE).follows, shares)


def lines(bench: Any) -> Iterator[tuple[str, str, str, bool]]:
    """What was measured, the result over the seeds, its target, and whether that is met."""
    means: dict[str, tuple[float, float]] = {}
    for kind in KINDS:
        outcomes = [trained(bench, kind, seed) for seed in SEEDS]
        loss, follows = means[kind] = fmean(o.loss for o in outcomes), fmean(o.follows for o in outcomes)
        result = f"held-out loss {loss:.5f}, follows {follows:.0%}"
        close = loss <= 1.02 * means["exact"][0] and follows >= means["exact"][1] - 0.05
        target = {"exact": "", "control": "worse than that"}.get(kind, "within 2% and 5 points of exact")
        yield kind, result, target, close != (kind == "control")
        if kind == "auto":
            shares = [outcome.shares for outcome in outcomes]
            yield "auto's shares", str(shares), "never 0.125", all(0.125 not in dict(run) for run in shares)
            last = [run[-1][0] for run in shares]
            yield "auto's last shares", str(last), "between 0.125 and 1", all(0.125 < share < 1 for share in last)
