"""contact_sheet.html: some samples as the model will see them, with warnings of cuts, bars and black frames."""

import base64
import io
import itertools
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from reeltune.common import console, files
from reeltune.common.data import cache
from reeltune.common.data.media import pictures, quality
from reeltune.common.data.rows import AUDIO, Unusable, as_unusable
from reeltune.common.data.samples import Sample, evenly_spaced
from reeltune.common.data.store import EncodeJob, Store, thread_count, threaded_map

FILE = "contact_sheet.html"

_TEMPLATE = Path(__file__).with_name(f"{FILE}.jinja")
_SAMPLES = 32  # so that the cost does not grow with the dataset
_FRAMES = 5
_PIXELS = 120 * 208  # of a thumbnail
_CAPTION = 600  # characters
_IGNORED = np.array([90, 0, 110], np.float32)  # the colour over what a mask leaves out

Card = dict[str, Any]
"""A sample's thumbnails, as `strips` by title, and its `faults`: the warnings, by kind."""


def write(run_folder: Path, samples: Sequence[Sample], store: Store) -> None:
    """Write the sheet and print its warnings. Thumbnails are cached, so a later start decodes nothing."""
    path, spec = run_folder / FILE, store.encoder.spec
    clips = [sample for sample in samples if "video" in sample.media]
    if not clips:  # prompts and precomputed latents have no pixels
        path.unlink(missing_ok=True)
        return
    chosen = _choose(clips)
    index = cache.key("contact sheet", sorted({sample.row.source.path for sample in chosen}))
    known = store.cache.read_index(index)
    keys = [cache.key(sample.key, sample.mask and sample.mask.cache_key) for sample in chosen]

    def card(number: int) -> Card:
        try:
            return known.get(keys[number]) or _card(chosen[number], spec.fps)
        except (Unusable, OSError) as error:
            return {"strips": {}, "faults": {}, "error": str(as_unusable(error))}
        finally:
            store.heartbeat()

    cards = list(threaded_map(card, range(len(chosen)), thread_count()))
    pictures.close_animations()
    if (current := {key: card for key, card in zip(keys, cards, strict=True) if card["strips"]}) != known:
        store.cache.write_index(index, current)

    counts = Counter(kind for card in cards for kind in card["faults"])
    found = ", ".join(f"{n} {'has' if n == 1 else 'have'} {kind}" for kind, n in counts.items())
    warning = found and (
        f"Of the {len(chosen)} samples on the contact sheet, {found}. The model would learn them. "
        "recipes/prepare_clips.py splits footage at cuts, crops bars and drops black clips."
    )
    shown = list(zip(chosen, cards, strict=True))
    files.write_html(path, _TEMPLATE, cards=shown, total=len(clips), warning=warning, longest=_CAPTION)
    console.say(f"  what the model will see: {path}")
    if warning:
        console.warn(warning)


def section(run_folder: Path) -> str:
    """The sheet as a piece of HTML for another page, which must allow `data:` images. Empty if the run has none."""
    path = run_folder / FILE
    page = path.read_text("utf-8", "replace") if path.is_file() else ""
    start, end = page.find("<section"), page.rfind("</section>")
    return f"{page[start:end]}</section>" if 0 <= start < end else ""


def _choose(samples: Sequence[Sample]) -> list[Sample]:
    """Samples from all over the data, in the files' order. A small source, or a few masks, still get a place."""

    def place(sample: Sample) -> tuple[int, int]:
        return sample.row.number, sample.start

    ordered = sorted(samples, key=place)
    if len(ordered) <= _SAMPLES:
        return ordered
    kinds = {(sample.row.source.path, sample.mask is None, sample.held_out): sample for sample in ordered}
    each_kind = evenly_spaced(list(kinds.values()), _SAMPLES // 2)
    chosen = {place(sample): sample for sample in (*each_kind, *evenly_spaced(ordered, _SAMPLES - len(each_kind)))}
    return sorted(chosen.values(), key=place)


def _card(sample: Sample, fps: float) -> Card:
    job = sample.job
    frames, height, width = job.size
    scale = min(1, math.sqrt(_PIXELS / (height * width)))
    small = max(1, round(height * scale)), max(1, round(width * scale))
    columns = {column: segments for column, segments in job.columns.items() if column != AUDIO}
    pixels = {column: x.numpy() for column, x in EncodeJob(columns, (frames, *small)).decode(fps).items()}
    clip = pixels["video"]
    strips = {column.replace("_", " "): _strip(x) for column, x in pixels.items()}
    if sample.mask:
        weights = _few_frames(sample.mask.decode((sample.mask.size[0], *small)))[..., None] / np.float32(255)
        shown = 0.2 + 0.8 * weights
        tinted = _few_frames(clip) * shown + _IGNORED * (1 - shown)
        strips["mask: purple is not learnt"] = _strip(tinted.astype(np.uint8))

    faults = {}
    shot_ends = set(itertools.accumulate(segment.frames for segment in job.columns["video"]))  # a scene's own cuts
    if cuts := [frame for frame in quality.find_cuts(clip) if frame not in shot_ends]:
        faults["a cut"] = f"a cut at frame {', '.join(map(str, cuts))}"
    if any(quality.find_bars(clip)):
        faults["black bars"] = "black bars"
    if black := sum(map(quality.is_black, clip)):
        faults["black frames"] = "all black" if black == frames else f"{black} of {frames} frames are black"
    return {"strips": strips, "faults": faults}


def _few_frames(frames: np.ndarray) -> np.ndarray:
    """A few frames, from the first to the last."""
    return frames[np.linspace(0, len(frames) - 1, min(len(frames), _FRAMES)).round().astype(int)]


def _strip(frames: np.ndarray) -> str:
    """A few frames side by side, with a white line between them, as a JPEG in base64."""
    spaced = np.pad(_few_frames(frames), ((0, 0), (0, 0), (0, 2), (0, 0)), constant_values=255)
    buffer = io.BytesIO()
    Image.fromarray(np.concatenate(list(spaced), 1)[:, :-2]).save(buffer, "JPEG", quality=80)
    return base64.b64encode(buffer.getvalue()).decode()
