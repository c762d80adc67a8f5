"""A run's report.html: its curves and samples, made from the run folder alone. It needs no script and no network."""

import json
import math
import os
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple
from urllib.parse import quote

from reeltune.common import files
from reeltune.common.data import contact_sheet
from reeltune.common.run import timing
from reeltune.common.run.finished import steps_with_weights
from reeltune.common.run.folder import best_step

Curve = list[tuple[int, float]]
Point = tuple[float, float]

_TITLES = {
    "loss": "Loss",
    "val_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "seconds": "Step time (s)",
    "memory_gib": "Memory (GiB)",
    "lr": "Learning rate",
}
_MAX_POINTS = 120  # a longer curve is drawn as the mean and the range of this many groups of steps
_MAX_COLUMNS, _MAX_ROWS = 8, 6  # browsers stop playing when a page has too many videos; further rows are links
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 350, 10, 160  # the plot's area within its 360x180 SVG
_TEMPLATE = Path(__file__).with_name("report.html.jinja")


class _Plot(NamedTuple):
    """A curve in the coordinates of its SVG."""

    first_step: int
    last_step: int
    ticks: list[tuple[float, float]]
    """The height and the value of each grid line."""
    line: list[Point]
    band: list[Point]
    """The outline of the values' range, where steps were grouped."""
    dots: list[Point]
    marks: dict[int, float]
    """The horizontal place of each marked step within the curve's range."""


class _SampleTable(NamedTuple):
    """The sample videos, with a row for each prompt and a column for each step."""

    steps: list[int]
    total_steps: int
    rows: list[tuple[str, dict[int, str]]]
    """Each caption, and the link to its video by step."""


def write(run_folder: Path) -> Path:
    """Write `report.html`, at any point of a run, and return its path."""
    curves = _read_curves(run_folder)
    order = [key for key in _TITLES if key in curves] + [key for key in curves if key not in _TITLES]
    best = best_step(run_folder)
    kept = {step: path.relative_to(run_folder).as_posix() for step, path in steps_with_weights(run_folder).items()}
    held_out = [dict(curves[key]) for key in order if key.endswith("val_loss")]
    losses = {
        step: fmean(curve[step] for curve in held_out) for step in kept if held_out and all(step in c for c in held_out)
    }
    path = run_folder / "report.html"
    files.write_html(
        path,
        _TEMPLATE,
        name=run_folder.resolve().name,
        samples=_sample_table(run_folder),
        max_rows=_MAX_ROWS,
        figures=[
            (_TITLES.get(key, key), _summary(curves[key]), _plot(curves[key], kept if key.endswith("loss") else ()))
            for key in order
        ],
        best=best,
        kept=kept,
        held_out=losses,
        times=timing.shares(timing.read(run_folder)),
        contact_sheet=contact_sheet.section(run_folder),
        settings=_read(run_folder / "config.yaml"),
        left=_LEFT,
        right=_RIGHT,
    )
    return path


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8", errors="replace") if path.is_file() else ""


def _read_curves(run_folder: Path) -> dict[str, Curve]:
    """Every number that was logged, by name. A null stands for a value that was not finite."""
    curves: dict[str, dict[int, float]] = defaultdict(dict)
    for line in [_read(run_folder / "metrics_step0.json"), *_read(run_folder / "metrics.jsonl").splitlines()]:
        try:
            row = json.loads(line)
        except json.JSONDecodeError:  # a run that was killed may leave half a line
            continue
        if isinstance(row, dict) and isinstance(step := row.pop("step", None), int):
            for key, value in row.items():
                if value is None or isinstance(value, int | float):
                    curves[key][step] = math.nan if value is None else float(value)
    return {key: sorted(points.items()) for key, points in curves.items()}


def _summary(curve: Curve) -> str:
    """The latest value, and how many were not finite."""
    step, value = curve[-1]
    bad = sum(not math.isfinite(value) for _, value in curve)
    return f"{value:.4g} at step {step}" + (f"; not finite at {bad} of {len(curve)} steps" if bad else "")


def _plot(curve: Curve, marked: Iterable[int]) -> _Plot | None:
    curve = [(step, value) for step, value in curve if math.isfinite(value)]
    if not curve:
        return None
    first, last = curve[0][0], curve[-1][0]
    values = [value for _, value in curve]
    logarithmic = min(values) > 0 and max(values) > 30 * median(values)  # so that a spike does not flatten the rest
    ticks = _ticks([math.log10(value) for value in values] if logarithmic else [0, *values], whole=logarithmic)

    def point(step: float, value: float) -> Point:
        across = (step - first) / (last - first) if last > first else 0.5
        up = ((math.log10(value) if logarithmic else value) - ticks[0]) / (ticks[-1] - ticks[0])
        return round(_LEFT + across * (_RIGHT - _LEFT), 1), round(_BOTTOM - up * (_BOTTOM - _TOP), 1)

    size = math.ceil(len(curve) / _MAX_POINTS)
    groups = [curve[i : i + size] for i in range(0, len(curve), size)]
    columns = [(fmean(step for step, _ in group), [value for _, value in group]) for group in groups]
    band = [point(x, max(ys)) for x, ys in columns] + [point(x, min(ys)) for x, ys in reversed(columns)]
    tick_values = [10**tick if logarithmic else tick for tick in ticks]
    return _Plot(
        first,
        last,
        ticks=[(point(first, value)[1], value) for value in tick_values],
        line=[point(x, fmean(ys)) for x, ys in columns],
        band=band if size > 1 else [],
        dots=[point(step, value) for step, value in curve] if len(curve) <= 30 else [],
        marks={step: point(step, values[0])[0] for step in marked if first <= step <= last},
    )


def _ticks(values: list[float], whole: bool) -> list[float]:
    """A few evenly spaced round numbers that enclose `values`."""
    least = max((max(values) - min(values)) / 5 or 1, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= least)
    first = math.floor(min(values) / gap)
    return [n * gap for n in range(first, max(math.ceil(max(values) / gap), first + 1) + 1)]


def _sample_table(run_folder: Path) -> _SampleTable:
    """Find the samples on disk. A prompt that changed on a resume gets a new row."""
    rows: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)
    for video in run_folder.glob("samples/step-*/*.mp4"):
        number = video.parent.name.removeprefix("step-")
        if number.isdecimal() and not video.name.startswith("."):
            caption = _read(video.with_suffix(".txt")).strip()
            rows[video.stem, caption][int(number)] = quote(os.fsencode(video.relative_to(run_folder).as_posix()))
    steps = shown = sorted({step for links in rows.values() for step in links})
    if len(steps) > _MAX_COLUMNS:
        shown = [steps[i * (len(steps) - 1) // (_MAX_COLUMNS - 1)] for i in range(_MAX_COLUMNS)]
    in_order = sorted(rows, key=lambda row: (len(row[0].partition("-")[0]), row))  # 99 comes before 100
    return _SampleTable(shown, len(steps), [(caption, rows[stem, caption]) for stem, caption in in_order])
