"""Which local file a path in an index means."""

import os
import re
import unicodedata

from reeltune.common.data.rows import File, Unusable


def fold(name: str) -> str:
    """Names that Windows and macOS take for the same file are equal after this."""
    return unicodedata.normalize("NFC", name).casefold()


class Finder:
    """Finds the local file that a row names, also when the index was written on another system."""

    def __init__(self, *bases: str) -> None:
        self.bases = [os.path.abspath(base) for base in bases]
        self._listings: dict[str, dict[str, list[str]]] = {}

    @classmethod
    def around(cls, folder: str) -> "Finder":
        """For an index in `folder`."""
        return cls(folder, os.path.join(folder, "videos"), os.path.dirname(folder), ".")

    def __call__(self, written: str, notes: list[str] | None = None) -> File:
        if re.match(r"[A-Za-z][\w+.-]+://", written.strip()):
            raise Unusable("it is a URL, and only local files are opened", "Download it and name the file.")
        for base in self.bases:
            if os.path.exists(path := os.path.join(base, written)):
                return File(os.path.normpath(path))
        cleaned = written.strip().strip("\"'").replace("\\", "/")
        parts = [part for part in cleaned.split("/") if part not in ("", ".")]
        absolute = bool(re.match(r"/|~/|[A-Za-z]:/", cleaned))
        if absolute and os.path.exists(path := os.path.expanduser(cleaned)):
            return File(os.path.abspath(path))
        for skip in range(len(parts)) if absolute else [0]:  # a moved dataset keeps the ends of its paths
            for base in self.bases:
                if parts and (found := self.follow(base, parts[skip:])):
                    if absolute and notes is not None:
                        notes.append(f"{cleaned} does not exist here; took {found}")
                    return File(found)
        raise Unusable(f"there is no {cleaned[:300]} in {self.bases[0]}", "Mend the path, or remove the row.")

    def follow(self, path: str, parts: list[str]) -> str | None:
        """What `parts` name below `path`, in any case."""
        for part in parts:
            if not os.path.exists(os.path.join(path, part)):
                if path not in self._listings:
                    self._listings[path] = {}
                    for name in os.listdir(path) if os.access(path, os.R_OK) and os.path.isdir(path) else []:
                        self._listings[path].setdefault(fold(name), []).append(name)
                matches = self._listings[path].get(fold(part), [])
                if len(matches) != 1:
                    return None
                part = matches[0]
            path = os.path.join(path, part)
        return os.path.normpath(path)
