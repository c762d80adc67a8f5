"""Dataset repositories, on the Hub or cloned: their card's configs, --data-files, and downloading.

`datasets` decides which files make up a config's splits, and loads them if they are parquet or arrow. Other files go to
the readers of local folders, because its CSV and videofolder loaders read the caption `001` as 1 and `NA` as missing.
"""

import glob
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import yaml
from huggingface_hub import metadata_load

from reeltune.common import console
from reeltune.common.data import cache
from reeltune.common.data.layouts import hf_datasets, splits, tables
from reeltune.common.data.layouts.records import ReadOptions, to_rows
from reeltune.common.data.layouts.tables import Table
from reeltune.common.data.rows import MEDIA_SUFFIXES, Row, Unusable, naming, suffix
from reeltune.common.errors import UserError
from reeltune.common.weights.hub import from_hub

if TYPE_CHECKING:
    import datasets

SOURCE_KINDS = "a folder of clips with .txt captions, an index file or a Hub dataset id"
_CARD = "README.md"
_HUB_ADVICE = "Check the connection and the dataset's page; for a private or gated one, run `hf auth login`."


@dataclass(frozen=True)
class Selection:
    """A local folder, and the files in it that a card or --data-files selects. None selects by the folder's layout."""

    folder: str
    files: list[str] | None = None


def select_local(folder: str, options: ReadOptions, cache_folder: Path) -> Selection:
    """Apply a local folder's dataset card and --data-files, if there are any."""
    configs = _card_configs(folder)
    options = _check_config(configs, folder, options)
    if not configs and not options.data_files:
        return Selection(folder)
    if "://" in str(configs) + str(options.data_files):
        raise UserError(f"{folder}: its {_CARD} or --data-files names a URL. Download the files, and name them.")
    real_folder = os.path.realpath(folder)
    with naming(folder), hf_datasets.library_call(f"Mend the configs in its {_CARD}, or remove them."):
        builder = _builder(real_folder, options, cache_dir=str(cache_folder / "tables" / "cards"))
    _, paths = _split_files(builder, folder, options)
    return Selection(folder, [os.path.normpath(os.path.join(folder, os.path.relpath(p, real_folder))) for p in paths])


def load(source: str, options: ReadOptions, cache_folder: Path) -> list[Row] | Selection:
    """Load `owner/name` or `owner/name@revision`: its rows if `datasets` reads it, or else its downloaded files."""
    folder = str(from_hub(source, options.flag, SOURCE_KINDS, repo_type="dataset", allow_patterns=[_CARD]))
    repo_id, commit = source.partition("@")[0], os.path.basename(folder)

    def download(patterns: list[str] | None) -> None:
        from_hub(f"{repo_id}@{commit}", options.flag, SOURCE_KINDS, repo_type="dataset", allow_patterns=patterns)

    configs = _card_configs(folder)
    options = _check_config(configs, source, options)
    if not configs and not options.data_files:
        download(None)
        return Selection(folder)

    # Offline, `datasets` takes the newest dataset in its cache folder. A folder for each request keeps that exact.
    cache_dir = cache_folder / "tables" / cache.key(repo_id, commit, options.config, options.data_files)
    settings = {"revision": commit, "cache_dir": str(cache_dir)}
    with naming(source), hf_datasets.library_call(_HUB_ADVICE):
        try:
            builder = _builder(repo_id, options, **settings)
        except ConnectionError:
            builder = None
    if builder is None:
        return _select_offline(source, folder, options, cache_folder)

    split, urls = _split_files(builder, source, options)
    names = [url.partition(f"@{commit}/")[2] for url in urls]
    if not all(suffix(url) in hf_datasets.SUFFIXES for url in urls):
        download(_download_patterns(names))
        return Selection(folder, [os.path.join(folder, name) for name in names])

    import datasets

    with naming(source), hf_datasets.library_call(_HUB_ADVICE):
        dataset = datasets.load_dataset(
            repo_id, split=split, verification_mode="no_checks", **_selection_arguments(options), **settings
        )
    table = hf_datasets.dataset_table(dataset, options, cache_folder)
    if _names_files(table, source, options):
        download(_by_suffix("", MEDIA_SUFFIXES | {".txt", ".caption"}))
    return to_rows(table, source, folder, options)


def _select_offline(source: str, folder: str, options: ReadOptions, cache_folder: Path) -> Selection:
    """Select from the files that an earlier download left in the Hub's cache."""
    try:
        return select_local(folder, options, cache_folder)
    except Unusable:
        raise UserError(
            f"{options.flag} {source}: the Hub cannot be reached, and these files are not in its cache. "
            "Check the connection and HF_HUB_OFFLINE."
        ) from None


def _card_configs(folder: str) -> list[dict[str, Any]]:
    """The `configs` in the YAML header of a folder's dataset card."""
    path = Path(folder, _CARD)
    if not path.is_file() or b"\nconfigs:" not in path.read_bytes():
        return []
    try:
        configs = (metadata_load(path) or {}).get("configs") or []
    except (ValueError, yaml.YAMLError):
        configs = None
    if not isinstance(configs, list) or not all(isinstance(c, dict) and "config_name" in c for c in configs):
        raise UserError(f"{path}: its header is not valid YAML with a config_name for each of its configs. Mend it.")
    return configs


def _check_config(configs: list[dict[str, Any]], source: str, options: ReadOptions) -> ReadOptions:
    """Check --data-config against a card. The result is `options`, without a config if the card has none."""
    names = [str(config["config_name"]) for config in configs]
    if not names:
        if options.config:  # not an error: it may be meant for another of the sources
            console.warn(f"{source} has no dataset card with configs, so --data-config does not apply to it.")
        return replace(options, config=None)
    if options.config and options.config not in names:
        raise UserError(f"--data-config {options.config}: {source} has no such config. It has: {', '.join(names)}.")
    has_default = len(names) == 1 or "default" in names or any(config.get("default") for config in configs)
    if not (options.config or options.data_files or has_default):
        raise UserError(f"{source} has the configs {', '.join(names)}. Choose one with --data-config.")
    return options


def _selection_arguments(options: ReadOptions) -> dict[str, Any]:
    return {"name": options.config, "data_files": list(options.data_files) or None}


def _builder(location: str, options: ReadOptions, **settings: str) -> "datasets.DatasetBuilder":
    import datasets

    try:
        return datasets.load_dataset_builder(location, **_selection_arguments(options), **settings)
    except FileNotFoundError:
        if not options.data_files:
            raise
        patterns = " ".join(options.data_files)
        raise Unusable(f"no data file matches --data-files {patterns}", "Write paths from its top folder.") from None


def _split_files(builder: "datasets.DatasetBuilder", source: str, options: ReadOptions) -> tuple[str, list[str]]:
    """The chosen split and its files. A dataset that comes from the cache, offline, lists none."""
    files = builder.config.data_files or {name: [] for name in builder.info.splits}
    by_split = {str(name): list(paths) for name, paths in files.items()}
    split = splits.choose(list(by_split), source, options)
    return split, by_split[split]


def _download_patterns(selected: list[str]) -> list[str]:
    """The patterns of the selected files, and of the clips, caption files and indexes that may go with them."""
    clips = [name for name in selected if suffix(name) in MEDIA_SUFFIXES]
    patterns = [glob.escape(name) for name in selected if suffix(name) in (".tar", *hf_datasets.SUFFIXES)]
    if len(patterns) == len(selected):
        return patterns
    clip_folder = os.path.commonpath([os.path.dirname(name) for name in clips]) if clips else ""
    text_suffixes = tables.SUFFIXES | {".txt", ".caption"}
    return patterns + _by_suffix(clip_folder, MEDIA_SUFFIXES) + _by_suffix("", text_suffixes)


def _by_suffix(folder: str, suffixes: set[str]) -> list[str]:
    """Patterns for the files at any depth below a folder that have one of these suffixes."""
    prefix = os.path.join(glob.escape(folder), "*")
    return [prefix + spelling for ending in sorted(suffixes) for spelling in (ending, ending.upper())]


def _names_files(table: Table, source: str, options: ReadOptions) -> bool:
    """Whether any of a table's media is a path, and not embedded."""
    clip_columns, other_columns = options.find_clip_columns(table.columns, source), options.media_aliases()
    for record in table.records:
        for column in (record.first_filled(clip_columns), *other_columns):
            value = record.values.get(column or "")
            items: Sequence[Any] = value if isinstance(value, list) else [value]
            if any(isinstance(item, str | dict) for item in items):
                return True
    return False
