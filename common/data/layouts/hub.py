"""Dataset repositories, on the Hub or cloned: their card's configs, --data-files, and downloading.

`datasets` decides which files make up a config's splits, and loads them if they are parquet or arrow. Other files go to
the readers of local folders, because its CSV and videofolder loaders read the caption `001` as 1 and `NA` as missing.
"""

import glob
import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import yaml
from huggingface_hub import metadata_load

from reeltune.common import console
from reeltune.common.data import cache
from reeltune.common.data.layouts import hf_datasets, splits
from reeltune.common.data.layouts.records import ReadOptions, to_rows
from reeltune.common.data.rows import Row, errors_about, suffix
from reeltune.common.errors import UserError
from reeltune.common.weights.hub import from_hub

SOURCE_KINDS = "a folder of clips with .txt captions, an index file or a Hub dataset id"
_CARD = "README.md"
_ADVICE = (
    f"Check --data-files and the configs in its {_CARD}. For a Hub id, check the connection; "
    "for a private or gated one, run `hf auth login`."
)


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
    with errors_about(folder), hf_datasets.calling_datasets(_ADVICE):
        _, paths = _split_files(real_folder, folder, options, cache_dir=str(cache_folder / "tables" / "cards"))
    return Selection(folder, [os.path.normpath(os.path.join(folder, os.path.relpath(p, real_folder))) for p in paths])


def load(source: str, options: ReadOptions, cache_folder: Path) -> list[Row] | Selection:
    """Load `owner/name` or `owner/name@revision`: its rows if `datasets` reads it, or else its downloaded files."""
    folder = str(from_hub(source, options.flag, SOURCE_KINDS, repo_type="dataset", allow_patterns=[_CARD]))
    repo_id, commit = source.partition("@")[0], os.path.basename(folder)

    def download(**patterns: list[str]) -> None:
        from_hub(f"{repo_id}@{commit}", options.flag, SOURCE_KINDS, repo_type="dataset", **patterns)

    configs = _card_configs(folder)
    options = _check_config(configs, source, options)
    if not configs and not options.data_files:
        download()
        return Selection(folder)
    download(ignore_patterns=["*.parquet", "*.arrow", "*.tar"])  # a table may name any clip

    import datasets

    # Offline, `datasets` takes the newest dataset in its cache folder. A folder for each request keeps that exact.
    cache_dir = cache_folder / "tables" / cache.key(repo_id, commit, options.config, options.data_files)
    settings = {"revision": commit, "cache_dir": str(cache_dir)}
    with errors_about(source), hf_datasets.calling_datasets(_ADVICE):
        try:
            split, urls = _split_files(repo_id, source, options, **settings)
        except ConnectionError:  # the files may be in the Hub's cache
            return select_local(folder, options, cache_folder)
        if all(suffix(url) in hf_datasets.SUFFIXES for url in urls):
            arguments = {"name": options.config, "data_files": list(options.data_files) or None, **settings}
            dataset = datasets.load_dataset(repo_id, split=split, verification_mode="no_checks", **arguments)
            return to_rows(hf_datasets.dataset_table(dataset, options, cache_folder), source, folder, options)
    names = [url.partition(f"@{commit}/")[2] for url in urls]
    if shards := [glob.escape(name) for name in names if suffix(name) == ".tar"]:
        download(allow_patterns=shards)
    return Selection(folder, [os.path.join(folder, name) for name in names])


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
        raise UserError(f"{path}: its header is not valid YAML with a config_name for each of its configs. Fix it.")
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


def _split_files(location: str, source: str, options: ReadOptions, **settings: str) -> tuple[str, list[str]]:
    """The chosen split and its files, as `datasets` resolves them. A dataset from its offline cache lists none."""
    import datasets

    data_files = list(options.data_files) or None
    builder = datasets.load_dataset_builder(location, options.config, data_files=data_files, **settings)
    files = builder.config.data_files or {name: [] for name in builder.info.splits}
    by_split = {str(name): list(paths) for name, paths in files.items()}
    split = splits.choose(list(by_split), source, options)
    return split, by_split[split]
