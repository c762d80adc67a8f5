"""Matching file names that differ in case or accents, without giving one clip's sidecar to another."""

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable

from reeltune.common.data.rows import MEDIA_SUFFIXES, suffix


def fold(name: str) -> str:
    """A file name with case and Unicode accents normalised, as Windows and macOS compare them."""
    return unicodedata.normalize("NFC", name).casefold()


def clip_stem(name: str) -> str:
    """A clip's name without its extension. A folder of frames has none."""
    ending = suffix(name)
    return name[: -len(ending)] if ending in MEDIA_SUFFIXES else name


def is_hidden(name: str) -> bool:
    """Whether a file or folder is hidden, or was left by an archiver, an office program or a NAS."""
    return name.startswith((".", "~$")) or name in ("__MACOSX", "@eaDir")


def list_folder(folder: str) -> list[str]:
    """The paths in a folder, but for hidden ones. Empty if there is no such folder, or it cannot be listed."""
    try:
        return [f"{folder}{os.sep}{name}" for name in os.listdir(folder) if not is_hidden(name)]
    except OSError:
        return []


def by_folded(names: Iterable[str]) -> dict[str, list[str]]:
    """The distinct names, grouped by their folded form."""
    groups = defaultdict(list)
    for name in dict.fromkeys(names):
        groups[fold(name)].append(name)
    return dict(groups)


def match_name(name: str, groups: dict[str, list[str]]) -> str | None:
    """The name in `groups` that is spelt as `name` is, or else the only one that differs in case or accents."""
    alike = groups.get(fold(name), [])
    return name if name in alike else alike[0] if len(alike) == 1 else None


class Sidecars:
    """Finds the caption files of clips among `names`, which are files and clips alike."""

    def __init__(self, names: Iterable[str]) -> None:
        stems = {name: clip_stem(name) for name in names}
        self._files = by_folded(name for name, stem in stems.items() if stem == name)
        self._stems = by_folded(stem for name, stem in stems.items() if stem != name)

    def has_clip(self, stem: str) -> bool:
        """Whether a clip has this stem, in any spelling."""
        return fold(stem) in self._stems

    def find(self, clip: str, endings: Iterable[str]) -> str | None:
        """The file that is named as the clip is, with the first of `endings` that there is one for."""
        stem = clip_stem(clip)
        key = fold(stem)
        for ending in endings:
            alike = self._files.get(key + ending.lower(), ())
            for name in [stem + ending] if stem + ending in alike else alike:
                # Another spelling counts only if no other clip could be meant, as A.mp4 could beside a.mp4.
                if not name.startswith(stem) and self._stems.get(key, [stem]) != [stem]:
                    continue
                # a.prompt.txt is not for a.mp4 if there is an a.prompt.mp4.
                own = key + ending.lower().rpartition(".")[0]
                if own == key or own == fold(clip) or own not in self._stems:
                    return name
        return None
