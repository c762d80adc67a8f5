"""Dataset splits: choosing one, and telling from their paths which files belong to the others."""

import os
import re
from collections.abc import Collection

from reeltune.common import console
from reeltune.common.data.layouts import tables
from reeltune.common.data.layouts.records import ReadOptions
from reeltune.common.data.rows import MEDIA_SUFFIXES, suffix
from reeltune.common.errors import UserError

# The split names that `datasets` knows, by preference.
_TRAIN_SPLITS = ("train", "training")
_HELD_OUT_SPLITS = ("validation", "val", "valid", "dev", "eval", "test", "evaluation", "testing")
_TABLE_SUFFIXES = tables.SUFFIXES | {".parquet", ".arrow", ".tar"}


def choose(splits: Collection[str], source: str, options: ReadOptions) -> str:
    """The split that the flag names; without the flag, the one with a usual name, or the only one."""
    flag, usual = ("--val-split", _HELD_OUT_SPLITS) if options.held_out else ("--split", _TRAIN_SPLITS)
    defaults = list(splits) if len(splits) == 1 else list(usual)
    candidates = [options.split] if options.split else defaults
    names = ", ".join(sorted(splits)) or "none"
    for name in candidates:
        if name in splits:
            if len(splits) > 1:
                console.say(f"{source}: reading the split {name}, of {names}.")
            return name
    raise UserError(f"{source} has no split {candidates[0]}. It has: {names}. Choose with {flag}.")


def files_outside_split(files: list[str], root: str, options: ReadOptions) -> set[str]:
    """The files below `root` to leave out, because their paths do not put them in the chosen split."""
    split_of = _splits_by_file(files, root, options.split)
    splits = set(split_of.values())
    if not splits and not options.split:
        return set()
    data_suffixes = MEDIA_SUFFIXES | {".parquet", ".tar"}
    unassigned = {path for path in files if path not in split_of and suffix(path) in data_suffixes}
    if unassigned and not options.split and (len(splits) == 1 or splits.isdisjoint(_TRAIN_SPLITS)):
        return set()  # one folder named `test` or `train` among others is only a folder

    chosen = choose(splits, root, options)
    outside = {path for path, split in split_of.items() if split != chosen}
    clip_suffixes = MEDIA_SUFFIXES | {".tar"}
    if not any(suffix(path) in clip_suffixes for path in split_of):
        # The splits are tables, and may name the clips that are in no split.
        return outside | {path for path in unassigned if suffix(path) == ".parquet"}
    if unassigned:
        console.warn(f"{root}: {len(unassigned):,} files are in no split and are left out, such as {min(unassigned)}.")
    return outside | unassigned


def _splits_by_file(files: list[str], root: str, requested: str | None) -> dict[str, str]:
    """The split of each file whose path names one."""
    names = [*_TRAIN_SPLITS, *_HELD_OUT_SPLITS, *([requested] if requested else [])]
    split = f"({'|'.join(map(re.escape, names))})"
    patterns = (
        rf"(?:data/)?{split}/",  # train/a.mp4
        rf"(?:.*/)?{split}(?:[-_.][^/]*)?\.(?:parquet|arrow|tar|csv|tsv|jsonl)$",  # x/train-0.parquet
        rf"(?:.*/)?{split}/[^/]+\.(?:parquet|arrow|tar)$",  # x/train/0.tar
    )
    pattern = re.compile("|".join(patterns), re.IGNORECASE)
    split_of = {}
    for path in files:
        if match := pattern.match(path, len(root) + 1):
            name = next(filter(None, match.groups()))
            split_of[path] = name if name == requested else name.lower()
    return split_of


def files_outside_selection(files: list[str], selected: Collection[str], options: ReadOptions) -> set[str]:
    """The files to leave out when a dataset card or --data-files selects some.

    A selection of clips leaves out the other clips, and a selection of tables the other tables. So selected clips keep
    their caption files or their index, and a selected index keeps the clips that it names.
    """
    kept = set(selected)
    clips = [path for path in files if suffix(path) in MEDIA_SUFFIXES]
    caption_stems = {os.path.splitext(path)[0] for path in kept if suffix(path) in (".txt", ".json")}
    kept.update(path for path in clips if os.path.splitext(path)[0] in caption_stems)
    suffixes = {suffix(path) for path in kept}
    if not options.data_files:  # `datasets` drops the formats that it does not know from a card's selection
        folders = {os.path.dirname(path) for path in kept}
        kept.update(path for path in clips if suffix(path) not in suffixes and os.path.dirname(path) in folders)

    narrowed: set[str] = set()
    for kind in (MEDIA_SUFFIXES, _TABLE_SUFFIXES):
        if kind & suffixes:
            narrowed |= kind
    return {path for path in files if suffix(path) in narrowed and path not in kept}
