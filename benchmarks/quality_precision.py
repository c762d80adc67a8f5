"""The low-precision rows of benchmarks/quality.py: the toy learns its new concept, and is sampled as it was trained."""

from collections.abc import Iterator
from typing import Any

from toy.score import Score

FULL = ("--full", "--lr=5e-4")
COMPARISONS = [("LoRA", (), {"fp8": 0.03, "nvfp4": 0.1}), ("full", FULL, {"nvfp4": 0.1})]
"""What trains, its flags, and how far each precision may fall behind bf16."""


def trained(bench: Any, kind: str, flags: tuple[str, ...], precision: str) -> Score:
    flags = (*flags, f"--base-precision={precision}", "--sample-every=0", "--eval-every=0")
    return bench.ours(bench.train(f"{kind}-{precision}", "wan_lora", bench.wan, *flags), bench.concept)


def lines(bench: Any) -> Iterator[tuple[str, Score, float]]:
    """Each result with the least share of its samples that must follow their prompts."""
    for kind, flags, margins in COMPARISONS:
        plain = trained(bench, kind, flags, "bf16")
        yield f"{kind}, bf16", plain, 0.8
        for precision, margin in margins.items():
            yield f"{kind}, {precision}", trained(bench, kind, flags, precision), plain.follows - margin
