"""`prepare_clips.log`: what became of each second of footage, one JSON object a line. It lets the script resume."""

import base64
import json
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from reeltune.common.errors import UserError
from reeltune.common.flags import flag

FORMAT = 1
NAME = "prepare_clips.log"


class Journal:
    """The log of one output folder. A line is added once its clips are on disk."""

    def __init__(self, folder: Path, settings: dict[str, Any]) -> None:
        """`settings` are the flags that decide where clips begin and end, which may not change within a folder."""
        self.path = folder / NAME
        if self.path.exists():
            with self.path.open("rb+") as file:  # a killed process may have left half a line
                file.truncate(sum(len(line) for line in file if line.endswith(b"\n")))
        header = next(self.lines(), None)
        if header is None:
            self.add(format=FORMAT, settings=settings)
        elif header.get("format", FORMAT) > FORMAT:
            raise UserError(f"{self.path} was written by a newer reeltune. Upgrade, or pick another --output.")
        elif changed := [f"{flag(k)} {v}" for k, v in header.get("settings", {}).items() if settings.get(k) != v]:
            raise UserError(f"{folder} was cut with {' '.join(changed)}. Pass that again, or pick another --output.")

    def add(self, **entry: Any) -> None:
        """Append a line."""
        with self.path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(entry, default=lambda raw: base64.b64encode(raw).decode()) + "\n")

    def lines(self) -> Iterator[dict[str, Any]]:
        """Every line so far."""
        if not self.path.exists():
            return
        with self.path.open("rb") as file:
            for number, line in enumerate(file, 1):
                try:
                    yield dict(json.loads(line))
                except (ValueError, TypeError):
                    raise UserError(f"Line {number} of {self.path} is damaged. Delete it and all after it.") from None

    def stretches(self) -> Iterator[tuple[str, dict[str, Any]]]:
        """Each stretch that was kept or dropped, with the id of its film."""
        return ((line["id"], stretch) for line in self.lines() for stretch in line.get("stretches", ()))

    def reached(self) -> dict[str, float]:
        """How many seconds of each film are done."""
        return defaultdict(float, ((film, stretch["end"]) for film, stretch in self.stretches()))

    def fingerprints(self) -> Iterator[tuple[str, bytes]]:
        """Each kept clip's name and fingerprint."""
        return ((s["clip"], base64.b64decode(s["fingerprint"])) for _, s in self.stretches() if "clip" in s)
