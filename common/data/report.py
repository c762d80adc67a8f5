"""Telling the user what became of each file."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reeltune.common import console, files
from reeltune.common.data.rows import Row
from reeltune.common.data.samples import Sample, fingerprint
from reeltune.common.errors import UserError

VERSION = 1
_SHOWN = 8


def _status(row: Row) -> str:
    return "rejected" if row.fault else "changed" if row.notes else "kept"


def write(path: Path, rows: Sequence[Row], samples: Sequence[Sample]) -> None:
    """Write the report, with a line for each file, and print a summary."""
    counts = {"kept": 0, "changed": 0, "rejected": 0} | Counter(map(_status, rows))
    buckets = {str(b): n for b, n in Counter(s.bucket for s in samples if not s.row.held_out).most_common()}
    held_out = sum(sample.row.held_out for sample in samples)
    windows = Counter(id(sample.row) for sample in samples)

    def entry(row: Row) -> dict[str, Any]:
        found: dict[str, Any] = {"file": row.name, "status": _status(row), "samples": windows[id(row)]}
        if row.fault:
            return found | {"reason": row.fault.reason, "fix": row.fault.fix}
        return found | ({"reason": "; ".join(row.notes)} if row.notes else {}) | {"held_out": row.held_out}

    totals = {**counts, "buckets": buckets, "held_out_samples": held_out}
    head = json.dumps({"version": VERSION, "fingerprint": fingerprint(samples), **totals}, indent=1)
    encode = json.JSONEncoder(ensure_ascii=False).encode
    body = ",\n  ".join(encode(entry(row)) for row in rows)
    try:
        with files.atomic(path) as draft:  # a name that is not Unicode comes out as a JSON escape
            draft.write_text(f'{head[:-2]},\n "files": [\n  {body}\n ]\n}}\n', "utf-8", "backslashreplace")
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Choose another --output.") from None

    console.say(f"Data: {', '.join(f'{n:,} {name}' for name, n in counts.items())}. Each file is in {path}.")
    if buckets:
        shown = [f"{n:,} of {name}" for name, n in list(buckets.items())[:_SHOWN]]
        shown += [f"{len(buckets) - _SHOWN} more sizes"] * (len(buckets) > _SHOWN)
        shown += [f"{held_out:,} held out"] * bool(held_out)
        console.say(f"  samples (frames x height x width): {', '.join(shown)}")
    for note, n in Counter(note for row in rows if not row.fault for note in row.notes).most_common(_SHOWN // 2):
        console.say(f"  changed, {n:,} {'file' if n == 1 else 'files'}: {note}")
    for row in [row for row in rows if row.fault][:_SHOWN]:
        console.warn(f"rejected {row.name}: {row.fault}")
    if counts["rejected"] > _SHOWN:
        console.warn(f"{counts['rejected'] - _SHOWN:,} more rejected files are in {path}.")
