"""A run's report.html: its curves and samples, made from the run folder alone. It needs no script and no network."""

import json
import math
from collections import defaultdict
from html import escape
from pathlib import Path
from statistics import fmean, median
from urllib.parse import quote

from reeltune.common import files

Curve = list[tuple[int, float]]

_TITLES = {
    "loss": "Loss",
    "val_loss": "Held-out loss",
    "grad_norm": "Gradient norm",
    "seconds": "Step time (s)",
    "memory_gib": "Memory (GiB)",
    "lr": "Learning rate",
}
_MAX_POINTS = 120  # a longer curve is drawn as the mean and the range of this many groups of steps
_MAX_COLUMNS = 8  # browsers stop playing when a page has too many videos
_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 350, 10, 160
_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; media-src * file:">
<style>
:root { color-scheme: light dark; font: 15px/1.4 system-ui, sans-serif }
body { margin: 2rem auto; padding: 0 1rem; max-width: 76rem }
h1, th, figcaption { overflow-wrap: anywhere }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(20rem, 1fr)); gap: 1.5rem }
figure { margin: 0 }
small { opacity: .7 }
svg { width: 100%; font-size: 11px; fill: currentColor }
svg line { stroke: #8884 }
svg polyline { fill: none; stroke: #3b82f6; stroke-width: 1.5 }
svg polygon { fill: #3b82f630 }
svg circle { fill: #3b82f6 }
.samples, pre { overflow-x: auto }
th[scope=row] { font-weight: normal; text-align: left; min-width: 9rem; max-width: 16rem; padding-right: 1rem }
video { display: block; min-width: 10rem; max-width: 24rem }
</style>
"""


def write(run_folder: Path) -> Path:
    """Write `report.html`, at any point of a run, and return its path."""
    name = escape(run_folder.resolve().name)
    curves = _read_curves(run_folder)
    order = [key for key in _TITLES if key in curves] + [key for key in curves if key not in _TITLES]
    plots = "\n".join(_plot(_TITLES.get(key, key), curves[key]) for key in order)
    page = f"{_HEAD}<title>{name} · reeltune</title>\n<h1>{name}</h1>\n{_samples(run_folder)}\n<h2>Curves</h2>\n"
    page += f'<div class="plots">\n{plots}\n</div>\n' if plots else "<p>No step has been logged yet.</p>\n"
    if settings := _read(run_folder / "config.yaml"):
        page += f"<details><summary>Settings</summary><pre>{escape(settings)}</pre></details>\n"
    path = run_folder / "report.html"
    with files.atomic(path) as draft:
        draft.write_text(page + "</html>\n", encoding="utf-8", errors="replace")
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


def _plot(title: str, curve: Curve) -> str:
    finite = [(step, value) for step, value in curve if math.isfinite(value)]
    note = f"{curve[-1][1]:.4g} at step {curve[-1][0]}"
    if len(finite) < len(curve):
        note += f"; not finite at {len(curve) - len(finite)} of {len(curve)} steps"
    drawing = _draw(finite) if finite else ""
    return (
        f"<figure><figcaption><b>{escape(title)}</b> <small>{note}</small></figcaption>"
        f'<svg viewBox="0 0 360 180" role="img" aria-label="{escape(title)} by step">{drawing}</svg></figure>'
    )


def _draw(curve: Curve) -> str:
    first, last = curve[0][0], curve[-1][0]
    values = [value for _, value in curve]
    logarithmic = min(values) > 0 and max(values) > 30 * median(values)  # so that a spike does not flatten the rest
    levels = _levels([math.log10(value) for value in values] if logarithmic else [0, *values], whole=logarithmic)
    bottom, span = levels[0], levels[-1] - levels[0]

    def place(step: float, value: float) -> tuple[str, str]:
        across = (step - first) / (last - first) if last > first else 0.5
        up = ((math.log10(value) if logarithmic else value) - bottom) / span
        return f"{_LEFT + across * (_RIGHT - _LEFT):.1f}", f"{_BOTTOM - up * (_BOTTOM - _TOP):.1f}"

    def path(points: list[tuple[float, float]]) -> str:
        return " ".join(",".join(place(*point)) for point in points)

    parts = []
    for level in levels:
        value = 10**level if logarithmic else level
        y = place(first, value)[1]
        parts.append(f'<line x1="{_LEFT}" x2="{_RIGHT}" y1="{y}" y2="{y}"/>')
        parts.append(f'<text x="{_LEFT - 6}" y="{y}" dy="4" text-anchor="end">{value:.3g}</text>')
    parts.append(f'<text x="{_LEFT}" y="176">step {first}</text>')
    parts.append(f'<text x="{_RIGHT}" y="176" text-anchor="end">{last}</text>')

    size = math.ceil(len(curve) / _MAX_POINTS)
    groups = [curve[i : i + size] for i in range(0, len(curve), size)]
    columns = [(fmean(step for step, _ in group), [value for _, value in group]) for group in groups]
    if size > 1:
        outline = [(x, max(ys)) for x, ys in columns] + [(x, min(ys)) for x, ys in columns[::-1]]
        parts.append(f'<polygon points="{path(outline)}"/>')
    parts.append(f'<polyline points="{path([(x, fmean(ys)) for x, ys in columns])}"/>')
    if len(curve) <= 30:
        parts += ['<circle cx="{}" cy="{}" r="2.5"/>'.format(*place(*point)) for point in curve]
    return "".join(parts)


def _levels(values: list[float], whole: bool) -> list[float]:
    """A few evenly spaced round numbers that enclose `values`."""
    least = max((max(values) - min(values)) / 5 or 1, 1 if whole else 1e-300)
    power = 10.0 ** math.floor(math.log10(least))
    gap = next(size * power for size in (1, 2, 5, 10, 20) if size * power >= least)
    first = math.floor(min(values) / gap)
    return [n * gap for n in range(first, max(math.ceil(max(values) / gap), first + 1) + 1)]


def _samples(run_folder: Path) -> str:
    """A row for each prompt and a column for each step. Prompts that change on a resume get new rows."""
    rows: dict[tuple[str, str], dict[int, Path]] = defaultdict(dict)
    for video in run_folder.glob("samples/step-*/*.mp4"):
        number = video.parent.name.removeprefix("step-")
        if number.isdecimal() and not video.name.startswith("."):
            rows[video.stem, _read(video.with_suffix(".txt")).strip()][int(number)] = video.relative_to(run_folder)
    steps = sorted({step for videos in rows.values() for step in videos})
    if not steps:
        return ""
    note = ""
    if len(steps) > _MAX_COLUMNS:
        note = f"<p><small>{_MAX_COLUMNS} of {len(steps)} sampled steps; all are in samples/.</small></p>"
        steps = [steps[i * (len(steps) - 1) // (_MAX_COLUMNS - 1)] for i in range(_MAX_COLUMNS)]
    lines = ["<tr><td></td>" + "".join(f'<th scope="col">step {step}</th>' for step in steps) + "</tr>"]
    for (_, caption), videos in sorted(rows.items()):
        cells = "".join(f"<td>{_video(videos[step]) if step in videos else ''}</td>" for step in steps)
        lines.append(f'<tr><th scope="row">{escape(caption)}</th>{cells}</tr>')
    table = "\n".join(lines)
    return f'<h2>Samples</h2>{note}\n<div class="samples"><table>\n{table}\n</table></div>'


def _video(path: Path) -> str:
    link = quote(bytes(path))
    return f'<a href="{link}"><video src="{link}" autoplay loop muted playsinline></video></a>'
