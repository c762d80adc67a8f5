"""One dataset must give the same batches in every layout, and other files beside it must not become data."""

import io
import json
import os
import shutil
import zipfile

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from safetensors.torch import save_file

from reeltune.common.data.rows import CsvCell
from reeltune.common.errors import UserError
from tests.data.helpers import prepare, report
from tests.data.layouts import (
    CAPTIONS,
    LAYOUTS,
    SCENES,
    as_csv,
    clean_batches,
    clips_in,
    contents,
    embedded,
    everything,
    indexed,
    longlive,
    one_index_for_all_splits,
    parquet,
    parquet_splits,
    read,
    records,
    save,
    saved,
    sidecars,
    two_lists,
    videofolder,
    webdataset,
)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return clean_batches(tmp_path_factory.mktemp("clean"))


USUAL = ("LongLive", "metadata.csv", "parquet with bytes", "save_to_disk", "webdataset", "merge.txt")


def is_usual(layout):
    return layout in USUAL or "latent" in layout


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if not is_usual(layout)])
def test_every_layout_gives_the_same_clips_and_captions(tmp_path, layout):
    source = LAYOUTS[layout](tmp_path / "data") or tmp_path / "data"
    clips = clips_in(tmp_path / "originals")
    found = contents(read(source, tmp_path / "cache"))
    assert sorted(found) == sorted((CAPTIONS[name], path.read_bytes()) for name, path in clips.items())


@pytest.mark.parametrize(
    "layout", [name if is_usual(name) else pytest.param(name, marks=pytest.mark.exhaustive) for name in LAYOUTS]
)
def test_every_layout_gives_the_same_batches(tmp_path, expected, layout):
    source = LAYOUTS[layout](tmp_path / "data") or tmp_path / "data"
    torch.testing.assert_close(everything(prepare(tmp_path, source, batch_size=2)), expected, rtol=0, atol=0)
    assert [entry["samples"] for entry in report(tmp_path).values()] == [1, 1, 1]


@pytest.mark.parametrize("layout", SCENES)
def test_the_shots_of_a_scene_keep_their_order(tmp_path, layout):
    SCENES[layout](tmp_path / "data")
    rows = read(tmp_path / "data", tmp_path / "cache")
    assert [row.captions[0] for row in rows] == [*CAPTIONS.values()]
    assert rows[0].scene and len({row.scene for row in rows}) == 1


def test_longlive_captions_alone_are_prompts_with_durations(tmp_path):
    longlive(tmp_path)
    rows = read(tmp_path / "caption", tmp_path / "cache")
    assert [(row.media, row.blocks, row.error) for row in rows] == [({}, blocks, None) for blocks in (3, 1, 2)]


@pytest.mark.parametrize("make", [parquet_splits, saved, videofolder, one_index_for_all_splits])
def test_splits(tmp_path, make):
    make(root := tmp_path / "data")
    assert len(prepare(tmp_path, root, split="test")) == 1
    clips = prepare(tmp_path, root, val_data=str(root))
    assert (len(clips), clips.eval_name, len(list(clips.at_fixed_noise([0.5])))) == (3, "val_loss", 1)
    with pytest.raises(UserError, match=r"no split dev. It has: test, train"):
        prepare(tmp_path, root, split="dev")


def test_tables_named_after_splits(tmp_path):
    root = indexed("train.csv", as_csv(records()[:2]))(tmp_path / "data")
    save(root / "test.csv", as_csv(records()[2:]))
    assert (len(prepare(tmp_path, root)), len(prepare(tmp_path, root, split="test"))) == (2, 1)


def test_another_trainers_cache_beside_the_clips_is_not_data(tmp_path):
    sidecars(root := tmp_path / "data")
    save(root / "cache/wan/metadata/grouped.arrow", "theirs")
    save_file({"latents_3x4x4": torch.zeros(3, 3, 4, 4)}, root / "a_0032x0032_wan.safetensors")
    assert len(prepare(tmp_path, root, trigger="SKS")) == 3


def test_latents_beside_their_clip_are_not_a_second_sample(tmp_path):
    sidecars(root := tmp_path / "data")
    torch.save(torch.zeros(3, 3, 4, 4), root / "a.pt")
    assert len(prepare(tmp_path, root)) == 3
    assert "clip of the same name" in report(tmp_path)["a.pt"]["reason"]


def test_a_captioned_file_of_an_unknown_kind_is_reported(tmp_path):
    sidecars(root := tmp_path / "data")
    for name in ("old.vob", "old.txt", "a.wav", "notes.docx", "README.txt"):
        save(root / name, "x")
    prepare(tmp_path, root)
    assert [name for name, entry in report(tmp_path).items() if entry["status"] == "rejected"] == ["old.vob"]


@pytest.mark.parametrize(
    "others",
    [
        {"metadata.json": '{"name": "pets", "description": "My pets", "version": 1}'},
        {"videos.txt": "\n".join(CAPTIONS)},
        {"metadata.csv": "\n".join(["file_name", *CAPTIONS])},
    ],
)
@pytest.mark.parametrize("ending", [".TXT", ".caption"])
def test_sidecars_count_beside_a_table_without_captions(tmp_path, expected, others, ending):
    sidecars(root := tmp_path / "data", caption_ending=ending)
    for name, content in others.items():
        save(root / name, content)
    torch.testing.assert_close(everything(prepare(tmp_path, root, batch_size=2)), expected)


def test_an_index_under_any_name_is_never_passed_over_in_silence(tmp_path, expected, capsys):
    root = indexed("pets.csv", as_csv(records()))(tmp_path / "data")
    save(root / "validation.json", '{"data": [{"caption": "a dog", "video_path": null}]}')
    save(root / "config.json", '{"epochs": 3, "description": "pets"}')
    save(root / "scores.csv", "step,loss\n1,2\n")
    torch.testing.assert_close(everything(prepare(tmp_path, root, batch_size=2)), expected)
    second = save(root / "more.json", json.dumps(records()))
    with pytest.raises(UserError, match=r"more than one index: more.json and pets.csv. Give the one to use as --data"):
        prepare(tmp_path, root, trigger="SKS")
    second.unlink()
    save(root / "a.txt", "one sidecar")
    assert len(prepare(tmp_path, root)) == 1
    assert "pets.csv, give it as --data" in "".join(capsys.readouterr())


def zipped(text):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(zipfile.ZipInfo("word/document.xml"), text)
    return buffer.getvalue()


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (r"{\rtf1\ansi a cat}", "rich text"),
        pytest.param(zipped("a cat"), "document", id="docx"),
        ("version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_a_caption_that_only_looks_like_text_is_rejected(tmp_path, content, reason):
    sidecars(root := tmp_path / "data")
    save(root / "a.txt", content)
    assert len(prepare(tmp_path, root)) == 2
    assert reason in report(tmp_path)["a.mp4"]["reason"]


def test_a_folder_that_cannot_be_listed_is_named(tmp_path, monkeypatch, capsys):
    def scandir(path, real=os.scandir):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    sidecars(root := tmp_path / "data", folders=("", "", "locked"))
    monkeypatch.setattr(os, "scandir", scandir)
    assert len(prepare(tmp_path, root)) == 2
    assert "locked cannot be listed (Permission denied)" in capsys.readouterr().err


def test_splits_in_capitals(tmp_path):
    sidecars(root := tmp_path / "data", folders=("Train", "Train", "Test"))
    assert len(prepare(tmp_path, root)) == 2
    assert len(prepare(tmp_path, root, split="Test")) == len(prepare(tmp_path, root, split="test")) == 1


def test_the_run_folder_may_not_be_the_data(tmp_path):
    sidecars(root := tmp_path / "data")
    with pytest.raises(UserError, match="is a data folder"):
        prepare(tmp_path, root, output=root)


def test_a_run_folder_and_the_cache_inside_the_data_are_not_data(tmp_path):
    sidecars(tmp_path)
    prepare(tmp_path, tmp_path)
    shutil.copy(tmp_path / "a.mp4", tmp_path / "run/sample.mp4")
    prepare(tmp_path, tmp_path)
    assert set(report(tmp_path)) == set(CAPTIONS)


ACTIONS = {name: [number, 0.5] for number, name in enumerate(CAPTIONS)}


def with_actions(rows, convert=lambda action: action):
    return [row | {"Action": convert(action)} for row, action in zip(rows, ACTIONS.values(), strict=True)]


def json_sidecars(root):
    sidecars(root)
    for name, action in ACTIONS.items():
        save((root / name).with_suffix(".json"), json.dumps({"action": action}))


def fields_of(caption):
    [name] = [name for name in CAPTIONS if CAPTIONS[name] == caption]
    return json.dumps({"caption": caption, "action": ACTIONS[name]})


def longlive_with_actions(root):
    longlive(root)
    for number, caption in zip((1, 2, 10), CAPTIONS.values(), strict=True):
        save(root / f"caption/walk/{number}.json", fields_of(caption))


def tensor_actions(root):
    root.mkdir()
    tensors = pa.FixedShapeTensorArray.from_numpy_ndarray(np.array([*ACTIONS.values()]))
    pq.write_table(pa.Table.from_pylist(embedded(root)).append_column("action", tensors), root / "a.parquet")


WITH_ACTIONS = {
    "csv": indexed("metadata.csv", as_csv(with_actions(records(), json.dumps))),
    "json": indexed("metadata.json", json.dumps(with_actions(records()))),
    "parquet": lambda root: parquet(root / "a.parquet", with_actions(embedded(root))),
    "parquet tensors": tensor_actions,
    "json sidecars": json_sidecars,
    "webdataset": lambda root: webdataset(root, lambda caption: (".json", fields_of(caption))),
    "LongLive": longlive_with_actions,
}


@pytest.mark.parametrize("layout", WITH_ACTIONS)
def test_extra_columns_come_from_every_layout_with_named_fields(tmp_path, layout):
    WITH_ACTIONS[layout](tmp_path / "data")
    rows = read(tmp_path / "data", tmp_path / "cache", extra_columns=("action",))
    actions = {row.captions[0]: row.extra["action"] for row in rows if row.origin}
    assert actions == {CAPTIONS[name]: json.dumps(a) if layout == "csv" else a for name, a in ACTIONS.items()}
    assert all(isinstance(action, CsvCell) == (layout == "csv") for action in actions.values())


def test_a_layout_without_the_extra_column_says_where_to_put_it(tmp_path):
    two_lists(tmp_path / "lists")
    with pytest.raises(UserError, match=r"videos.txt has no column reward.*It has: video, caption.*metadata.csv"):
        read(tmp_path / "lists", tmp_path / "cache", extra_columns=("reward",))
    sidecars(tmp_path / "sidecars")
    first, *_ = read(tmp_path / "sidecars", tmp_path / "cache", extra_columns=("reward",))
    assert 'Write {"reward": ...} in a.json' in str(first.error)
