"""Input through `datasets`: parquet files, and a recipe's own Dataset."""

import json
import sys
from pathlib import Path

import datasets
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reeltune.common.data import layouts
from reeltune.common.errors import UserError
from tests.data.helpers import grey, prepare, report
from tests.data.layouts import (
    CAPTIONS,
    LAYOUTS,
    as_csv,
    contents,
    indexed,
    parquet,
    parquet_splits,
    read,
    save,
)


def test_an_imagefolder_and_its_parquet_agree(tmp_path):
    (tmp_path / "data").mkdir()
    Image.fromarray(grey(90)[0]).save(tmp_path / "data/a.png")
    save(tmp_path / "data/metadata.csv", "file_name,text\na.png,grey\n")
    images = datasets.Dataset.from_dict({"image": [Image.fromarray(grey(90)[0])], "text": ["grey"]})
    images.to_parquet(tmp_path / "images.parquet")
    for source in ("data", "images.parquet"):
        [batch] = prepare(tmp_path, tmp_path / source).at(1)
        assert torch.equal(batch.latents, torch.full((1, 3, 1, 4, 4), 90.0))


def test_ragged_latents_are_rejected(tmp_path):
    good = np.zeros((3, 1, 2, 2)).tolist()
    rows = [{"latents": good, "text": "a"}, {"latents": [*good[:2], [[[0.0], [0.0] * 3]]], "text": "b"}]
    parquet(tmp_path / "data/a.parquet", rows)
    assert len(prepare(tmp_path, tmp_path / "data")) == 1
    assert "differ in length" in report(tmp_path)["a.parquet, row 2"]["reason"]


def test_a_cache_that_cannot_take_a_table_is_not_blamed_on_the_table(tmp_path):
    parquet_splits(tmp_path / "data")
    save(tmp_path / "cache/v1/tables", "in the way")
    with pytest.raises(UserError, match=r"The cache .* cannot be written"):
        prepare(tmp_path, tmp_path / "data")


def test_a_shard_that_is_damaged_inside_is_rejected_alone(tmp_path):
    parquet_splits(tmp_path / "data")
    shard = tmp_path / "data/data/train-00000-of-00002.parquet"
    shard.write_bytes(b"PAR1" + bytes(64) + shard.read_bytes()[68:])
    for _ in range(2):  # the second start must not find half a copy in the cache
        damaged, whole = read(tmp_path / "data", tmp_path / "cache")
        assert "cannot be read as a dataset" in damaged.error.reason and whole.error is None


def numbered(count=8):
    """Records with embedded stand-ins for clips, which the readers do not decode."""
    clips = [{"bytes": b"clip %d" % n, "path": None} for n in range(count)]
    table = {"video": clips, "caption": [f"{n:03}" for n in range(count)], "reward": list(range(count))}
    return datasets.Dataset.from_dict(table).cast_column("video", datasets.Video(decode=False))


@pytest.fixture(scope="module")
def on_disk(tmp_path_factory):
    numbered().save_to_disk(folder := tmp_path_factory.mktemp("saved"), num_shards=2)
    return datasets.load_from_disk(folder)


def reversed_bytes(record):
    return {"video": {"bytes": record["video"]["bytes"][::-1], "path": None}}


def swap_in_clips(dataset):
    clips = [{"bytes": b"other %d" % n, "path": None} for n in range(len(dataset))]
    return dataset.remove_columns("video").add_column("video", clips)


OPERATIONS = {
    "filter": lambda dataset: dataset.filter(lambda record: record["reward"] != 2),
    "shuffle": lambda dataset: dataset.shuffle(seed=0),
    "slice": lambda dataset: dataset.select(range(1, len(dataset))),
    "repeat": lambda dataset: dataset.select([0, *range(len(dataset))]),
    "map": lambda dataset: dataset.map(lambda record: {"caption": record["caption"] + "!"}),
    "map in memory": lambda dataset: dataset.map(reversed_bytes, keep_in_memory=True),
    "swap the clips": swap_in_clips,
    "rename": lambda dataset: dataset.rename_column("video", "mp4").rename_column("mp4", "video"),
    "concatenate": lambda dataset: datasets.concatenate_datasets([dataset, dataset.select([1, 0])]),
    "format": lambda dataset: dataset.with_format("numpy").with_format(None),
}


@given(st.booleans(), st.lists(st.sampled_from(list(OPERATIONS)), min_size=1, max_size=3))
def test_a_recipes_dataset_gives_the_rows_that_iterating_it_does(tmp_path_factory, on_disk, in_memory, operations):
    dataset = numbered() if in_memory else on_disk
    for name in operations:
        dataset = OPERATIONS[name](dataset)
    cache = tmp_path_factory.getbasetemp() / "shared-cache"  # a stale copy would show
    rows = layouts.read_dataset(dataset, layouts.ReadOptions(extra_columns=("reward",)), cache)
    assert contents(rows) == [(record["caption"], record["video"]["bytes"]) for record in dataset]
    assert [row.extra["reward"] for row in rows] == list(dataset["reward"])


def test_filtering_a_dataset_on_disk_copies_no_clips(tmp_path, on_disk):
    dataset = on_disk.add_column("weight", [1.0] * 8).filter(lambda record: record["reward"] > 5).shuffle(seed=0)
    rows = layouts.read_dataset(dataset.remove_columns("reward"), layouts.ReadOptions(), tmp_path / "cache")
    assert sorted(contents(rows)) == [("006", b"clip 6"), ("007", b"clip 7")]
    assert not (tmp_path / "cache").exists()


def test_a_recipes_videofolder_keeps_its_captions_or_says_how_to(tmp_path, monkeypatch, capsys):
    def load(builder, **options):
        return datasets.load_dataset(builder, split="train", cache_dir=str(tmp_path / "theirs"), **options)

    def rows_of(dataset):
        found = layouts.read_dataset(dataset, layouts.ReadOptions(extra_columns=("reward",)), tmp_path / "cache")
        return [(Path(row.name).name, *row.captions, row.extra["reward"]) for row in found]

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    expected = list(zip(CAPTIONS, ["001", "NA", "3"], [1, 2, 3], strict=True))
    rows = [{"file_name": name, "text": text, "reward": reward} for name, text, reward in expected]
    monkeypatch.chdir(indexed("metadata.csv", as_csv(rows))(tmp_path / "csv"))
    with pytest.raises(UserError, match=r'reads the caption 001 in a CSV as 1.*converters={"text": str}'):
        rows_of(load("videofolder", data_dir=str(tmp_path / "csv")))
    assert rows_of(load("csv", data_files="metadata.csv", converters={"text": str}, keep_default_na=False)) == expected

    root = indexed("metadata.jsonl", "\n".join(map(json.dumps, rows)))(tmp_path / "jsonl")
    dataset = load("videofolder", data_dir=str(root)).cast_column("video", datasets.Video(decode=False))
    assert rows_of(dataset.filter(lambda row: row["reward"] < 3)) == expected[:2]
    rows_of(dataset.map(lambda row: {"text": None if row["text"] == "NA" else row["text"]}))
    assert "reads NA and None in a CSV as missing" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda dataset: dataset.to_iterable_dataset(), "IterableDataset, not a datasets.Dataset"),
        (lambda dataset: dataset.with_transform(lambda batch: batch), "Use `map`"),
    ],
)
def test_a_dataset_that_is_only_made_while_iterating_is_refused(tmp_path, change, message):
    with pytest.raises(UserError, match=message):
        layouts.read_dataset(change(numbered()), layouts.ReadOptions(), tmp_path)


def test_a_cached_start_does_without_the_library(tmp_path, monkeypatch):
    parquet_splits(tmp_path / "parquet")
    first = contents(read(tmp_path / "parquet", tmp_path / "cache"))
    monkeypatch.setitem(sys.modules, "datasets", None)  # importing it now fails
    assert contents(read(tmp_path / "parquet", tmp_path / "cache")) == first
    for layout in ("nested", "metadata.csv", "webdataset"):
        LAYOUTS[layout](tmp_path / layout)
        assert sorted(contents(read(tmp_path / layout, tmp_path / "cache"))) == sorted(first)
