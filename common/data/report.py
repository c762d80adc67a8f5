"""data_report.json, with a line for each file, and the summary of it that a run prints."""

import json
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reeltune.common import console, files
from reeltune.common.data.rows import Media
from reeltune.common.data.samples import Bucket, ProbedRow, Sample, evaluation_samples, fingerprint, samples_digest
from reeltune.common.errors import UserError

VERSION = 1
_SHOWN = 8  # buckets, or rejected files, in the printed summary


def write(path: Path, rows: Sequence[ProbedRow], samples: Sequence[Sample], fps: float) -> None:
    """Write the report, and print its summary."""
    statuses = ["rejected" if row.error else "changed" if row.notes else "kept" for row in rows]
    counts = {"kept": 0, "changed": 0, "rejected": 0} | Counter(statuses)
    buckets = Counter(sample.bucket for sample in samples if not sample.held_out)
    per_epoch: Counter[Bucket] = Counter()
    for sample in samples:
        per_epoch[sample.bucket] += 0 if sample.held_out else sample.row.repeats
    held_out = [sample for sample in samples if sample.held_out]
    held_out_rows = {row.number for sample in held_out for row in sample.rows}
    windows = Counter(sample.row.number for sample in samples)

    def entry(row: ProbedRow, status: str) -> dict[str, Any]:
        fields: dict[str, Any] = {"file": row.name, "status": status, "samples": windows[row.number]}
        if row.error:
            return fields | {"reason": row.error.reason, "fix": row.error.fix}
        if row.notes:
            fields["reason"] = "; ".join(row.notes)
        fields["held_out"] = row.number in held_out_rows
        return fields

    totals = {
        "version": VERSION,
        "fingerprint": fingerprint(samples),
        "evaluation_fingerprint": samples_digest(evaluation_samples(samples)),
        **counts,
        "buckets": {str(bucket): n for bucket, n in buckets.most_common()},
        "samples_per_epoch": per_epoch.total(),
        "held_out_samples": len(held_out),
    }
    head = json.dumps(totals, indent=1)
    body = ",\n  ".join(map(json.JSONEncoder(ensure_ascii=False).encode, map(entry, rows, statuses)))
    _write_text(path, f'{head[:-2]},\n "files": [\n  {body}\n ]\n}}\n')

    console.say(f"Data: {', '.join(f'{n:,} {name}' for name, n in counts.items())}. Each file is in {path}.")
    if buckets:
        shown = [
            f"{buckets[bucket]:,} of {bucket}" + (f" ({n:,} with repeats)" if n != buckets[bucket] else "")
            for bucket, n in (+per_epoch).most_common(_SHOWN)
        ]
        if len(buckets) > _SHOWN:
            shown.append(f"{len(buckets) - _SHOWN} more sizes")
        if held_out:
            shown.append(f"{len(held_out):,} held out")
        console.say(f"  samples (frames x height x width): {', '.join(shown)}; {per_epoch.total():,} in an epoch")
    notes = Counter(note for row in rows if not row.error for note in row.notes)
    for note, n in notes.most_common(_SHOWN // 2):
        console.say(f"  changed, {n:,} {'file' if n == 1 else 'files'}: {note}")
    if len(notes) > _SHOWN // 2:
        console.say(f"  {len(notes) - _SHOWN // 2:,} more changes are in the report")
    _say_unused(rows, samples, fps)
    for row in [row for row in rows if row.error][:_SHOWN]:
        console.warn(f"rejected {row.name}: {row.error}")
    if counts["rejected"] > _SHOWN:
        console.warn(f"{counts['rejected'] - _SHOWN:,} more rejected files are in {path}.")


def _write_text(path: Path, text: str) -> None:
    """Write the file whole. A name that is not Unicode comes out as an escape, which JSON reads."""
    try:
        with files.atomic(path) as draft:
            draft.write_text(text, "utf-8", "backslashreplace")
    except OSError as error:
        raise UserError(f"{path} cannot be written ({error.strerror}). Choose another --output.") from None


def _say_unused(rows: Sequence[ProbedRow], samples: Sequence[Sample], fps: float) -> None:
    """Print a line about the clips of which the samples use less than half."""
    used: Counter[Media] = Counter()
    for sample in samples:
        if "video" in sample.media and sample.media["video"].info.stored_frames > 1:
            for segment in sample.job.columns["video"]:
                used[segment.file.media] += segment.frames
    clips = [
        (file.info.seconds, used[file.media] / fps, row.name)
        for row in rows
        if (file := row.media.get("video")) and 0 < 2 * used[file.media] < file.info.frames_at(fps)
    ]
    if clips:
        whole, part, name = max(clips)
        others = f", and less than half of {len(clips) - 1:,} more clips" if len(clips) > 1 else ""
        console.say(
            f"  mostly unused: only {part:,.1f} of the {whole:,.1f} s of {name} are used{others}. "
            "--buckets cuts long clips into windows, and recipes/prepare_clips.py splits footage at its cuts."
        )
