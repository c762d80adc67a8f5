"""The distillation rows of benchmarks/quality.py: the toy's three-step student beside its guided teacher."""

from collections.abc import Iterator
from typing import Any

import yaml


def lines(bench: Any) -> Iterator[tuple[str, object, str, bool]]:
    """What is measured, the figure, its target and whether that is met."""
    run = bench.train("dmd", "dmd_distill", bench.wan)
    guidance = yaml.safe_load((run / "config.yaml").read_text())["guidance"]
    student = bench.ours(run, bench.known)
    three_steps, teacher = (bench.stock(bench.wan, bench.known, steps=steps, guidance=guidance) for steps in (3, 50))
    yield "teacher, 50 steps", teacher, "", True
    yield "teacher, 3 steps", three_steps, "", True
    yield "student", student, "within 5 points", student.follows >= teacher.follows - 0.05

    ours, theirs = student.free_choices(), teacher.free_choices()
    kept = {"motion": (ours["speed"].mean(), theirs["speed"].mean())}
    kept |= {f"variety of {name}": (ours[name].std(), theirs[name].std()) for name in theirs}
    for what, (found, wanted) in kept.items():
        yield what, f"{found:.2f} of {wanted:.2f}", "at least 80%", bool(found >= 0.8 * wanted)

    measured = f"{student.sharpness:.4f}; the teacher's {three_steps.sharpness:.4f} and {teacher.sharpness:.4f}"
    gap = teacher.sharpness - three_steps.sharpness
    yield "sharpness", measured, "half of a positive gap", 0 < gap / 2 <= student.sharpness - three_steps.sharpness
