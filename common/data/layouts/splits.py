"""Choosing a split, and telling which files belong to it."""

import re
from collections.abc import Collection

from reeltune.common import console
from reeltune.common.data.layouts.columns import Wanted
from reeltune.common.data.rows import MEDIA_SUFFIXES, suffix
from reeltune.common.errors import UserError

# The names that `datasets` knows, by preference.
_TRAIN = ("train", "training")
_HELD_OUT = ("validation", "val", "valid", "dev", "eval", "test", "evaluation", "testing")


def choose(splits: Collection[str], source: str, wanted: Wanted) -> str:
    flag, usual = ("--val-split", _HELD_OUT) if wanted.held_out else ("--split", _TRAIN)
    for name in [wanted.split] if wanted.split else [*usual, *(splits if len(splits) == 1 else ())]:
        if name in splits:
            if len(splits) > 1:
                console.say(f"{source}: reading the split {name}, of {', '.join(sorted(splits))}.")
            return name
    names = ", ".join(sorted(splits)) or "none"
    raise UserError(f"{source} has no split {wanted.split or usual[0]}. It has: {names}. Choose with {flag}.")


def outside(files: list[str], root: str, wanted: Wanted) -> set[str]:
    """Splits are top folders (`train/a.mp4`), hold shards (`x/train/0.tar`) or begin a name (`x/train-0.parquet`)."""
    names = "|".join(map(re.escape, [*_TRAIN, *_HELD_OUT, *filter(None, [wanted.split])]))
    table = rf"(?:.*/)?({names})(?:(?:[-_.][^/]*)?\.(?:parquet|arrow|tar|csv|tsv|jsonl)|/[^/]+\.(?:parquet|arrow|tar))$"
    pattern = re.compile(rf"(?:data/)?({names})/|{table}", re.I)
    splits = {path: match[1] or match[2] for path in files if (match := pattern.match(path, len(root) + 1))}
    splits = {path: name if name == wanted.split else name.lower() for path, name in splits.items()}
    found = set(splits.values())
    if not found and not wanted.split:
        return set()
    loose = {path for path in files if path not in splits and suffix(path) in MEDIA_SUFFIXES | {".parquet", ".tar"}}
    if not wanted.split and loose and (len(found) == 1 or found.isdisjoint(_TRAIN)):
        return set()  # a folder named `test` or `train` among others is only a folder
    chosen = choose(found, root, wanted)
    others = {path for path, split in splits.items() if split != chosen}
    if all(suffix(path) not in MEDIA_SUFFIXES | {".tar"} for path in splits):
        return others | {path for path in loose if suffix(path) == ".parquet"}  # the tables may name the loose clips
    if loose:
        console.warn(f"{root}: {len(loose):,} files are in no split and are left out, such as {min(loose)}.")
    return others | loose
