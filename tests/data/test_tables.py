"""Index files: their dialects, their columns, and the paths in them."""

import csv
import json
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.data.layouts import tables, text
from reeltune.common.errors import UserError
from tests.data.helpers import Encoder, prepare, report
from tests.data.layouts import (
    CAPTIONS,
    as_csv,
    clean_batches,
    clips_in,
    everything,
    indexed,
    parquet,
    read,
    records,
    save,
    two_lists,
)


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    return clean_batches(tmp_path_factory.mktemp("clean"))


def test_ambiguous_or_unusual_columns_ask_for_a_flag(tmp_path):
    rows = [{"Shot": name, "caption": "short", "prompt": "long"} for name in CAPTIONS]
    root = indexed("metadata.csv", as_csv(rows))(tmp_path / "data")
    with pytest.raises(UserError, match=r"caption and prompt. Choose one with --caption-column"):
        prepare(tmp_path, root)
    with pytest.raises(UserError, match="--video-column"):
        prepare(tmp_path, root, caption_column="prompt")
    with pytest.raises(UserError, match=r"no such column. It has: shot, caption, prompt"):
        prepare(tmp_path, root, caption_column="prompt", video_column="take")
    prepare(tmp_path, root, encoder := Encoder(), caption_column="prompt", video_column="Shot")
    assert encoder.captions == ["", "long"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("metadata.csv", "video,caption\na.mp4,café".encode("cp1252"), "line 2 is not UTF-8.*legacy.*Save it as UTF-8"),
        ("metadata.csv", 'video,caption\na.mp4,"open\n猫.mp4,cat\n', "quote in the row of a.mp4 is never closed"),
        ("metadata.csv", "one,two\nx,y\n", "It has: one, two.*--video-column"),
        ("metadata.json", '[{"video": "a.mp4", "caption": "x"},\n{"video": \n', "line 3 is not valid JSON"),
        ("metadata.jsonl", '{\n"video": "a.mp4"\n"caption": "x"\n}\n', "line 3 is not valid JSON"),
        ("metadata.json", '{"data": [\n' + '{"video": "a.mp4"}\n' * 4, "line 3 is not valid JSON"),
        ("merge.txt", "old/videos,older/index.json", "names old/videos, which does not exist"),
        ("metadata.jsonl", "1\n2\n", "the entry 1 is not an object"),
        ("videos.txt", "a.mp4\n猫.mp4\n", "has 2 lines and .* has 1"),
        ("metadata.parquet", "not parquet", "cannot be read as a dataset"),
    ],
)
def test_an_index_that_cannot_be_trusted_names_the_cause(tmp_path, name, content, message):
    root = indexed(name, content)(tmp_path / "data")
    save(root / "prompt.txt", "one")
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, root / name)


@pytest.mark.parametrize(
    ("place", "bad", "reason"),
    [
        (0, "My clips", "line 1 is not valid JSON"),
        (1, '{"video": "b.mp4", "caption": "cut sh', "line 2 is not valid JSON"),
        (2, "7", "the entry 7 is not an object"),
        (3, '{"video": ', "line 4 is not valid JSON"),
    ],
)
def test_a_bad_line_of_json_lines_is_rejected_alone(tmp_path, expected, place, bad, reason):
    lines = [json.dumps(record) for record in records()]
    lines.insert(place, bad)
    root = indexed("metadata.jsonl", "\n".join(lines))(tmp_path / "data")
    torch.testing.assert_close(everything(prepare(tmp_path, root, batch_size=2)), expected, rtol=0, atol=0)
    [(name, entry)] = [item for item in report(tmp_path).items() if item[1]["status"] == "rejected"]
    assert name == f"metadata.jsonl, row {place + 1}" and reason in entry["reason"]
    with pytest.raises(UserError, match=f"prompt {place + 1}: {reason}"):
        prepare(tmp_path, root, prompts=root / "metadata.jsonl")


def test_rows_that_name_no_local_file_are_rejected_alone(tmp_path):
    rows = "video,caption\na.mp4,good\ngone.mp4,x\nhttps://example.invalid/b.mp4,x\n,x\n猫.mp4,\n"
    assert len(prepare(tmp_path, indexed("metadata.csv", rows)(tmp_path / "data"))) == 1
    reasons = {name: entry.get("reason", "") for name, entry in report(tmp_path).items()}
    assert "there is no gone.mp4" in reasons["metadata.csv, row 2"]
    assert "only local files" in reasons["metadata.csv, row 3"]
    assert "video is empty" in reasons["metadata.csv, row 4"]
    assert "caption is empty" in reasons["猫.mp4"]
    assert "no row for it" in reasons["my clip é.mp4"]


def test_a_missing_value_from_pandas_is_no_caption(tmp_path):
    rows = [
        {"video": "a.mp4", "caption": float("nan")},
        {"video": "猫.mp4", "caption": "a cat", "scene_id": float("nan")},
    ]
    prepare(tmp_path, indexed("metadata.json", json.dumps(rows))(tmp_path / "data"), encoder := Encoder())
    assert encoder.captions == ["", "a cat"]


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff\x1a"), max_size=20), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_any_caption_survives_any_dialect(tmp_path_factory, captions, delimiter, encoding):
    rows = [{"video": f"{number}.mp4", "caption": caption} for number, caption in enumerate(captions)]
    content = as_csv(rows, delimiter=delimiter, quoting=csv.QUOTE_ALL).encode(encoding)
    table = tables.read(save(tmp_path_factory.mktemp("t") / "a.csv", content), {"video", "caption"})
    found = [record.values for record in table.records]
    assert [(r["video"], r["caption"].split()) for r in found] == [(r["video"], r["caption"].split()) for r in rows]


@pytest.mark.parametrize("prefix", ["C:\\Users\\me\\clips\\", "/home/someone/else/"])
def test_a_missing_absolute_path_is_not_replaced_by_a_file_of_the_same_name(tmp_path, prefix):
    root = indexed("metadata.csv", as_csv(records(prefix=prefix)))(tmp_path / "data")
    with pytest.raises(UserError, match=r"a.mp4 does not exist on this machine.*write its paths relative to"):
        prepare(tmp_path, root)


def test_moved_paths_all_lose_the_same_prefix(tmp_path):
    rows = "video,caption\n/old/day/clips/a.mp4,day\n/old/night/clips/a.mp4,night\n"
    root = indexed("metadata.csv", rows, "clips")(tmp_path / "data")
    assert all("does not exist on this machine" in row.error.reason for row in read(root / "metadata.csv", tmp_path))
    shutil.copytree(root / "clips", root / "day/clips")
    day, night = read(root / "metadata.csv", tmp_path)
    assert day.name == str(root / "day/clips/a.mp4") and f"{root}/ replaces /old/" in day.notes[0]
    assert "there is no night/clips/a.mp4" in night.error.reason


@pytest.mark.parametrize("caption", ["一只猫", "中 dog", "猫 sleeps", "SKS 一只猫"])
@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_chinese_in_utf_16_is_read_right_or_refused(caption, encoding):
    assert text.decode(f"\ufeff{caption}".encode(encoding)) == caption
    if caption.startswith("SKS"):
        assert text.decode(caption.encode(encoding)) == caption
    else:
        with pytest.raises(UserError, match="Save it as UTF-8"):
            text.decode(caption.encode(encoding))


@pytest.mark.parametrize("elsewhere", ["data", "working"])
def test_paths_start_outside_the_index_folder_for_all_rows_or_for_none(tmp_path, monkeypatch, elsewhere):
    (tmp_path / "working").mkdir()
    monkeypatch.chdir(tmp_path / "working")
    outside = clips_in(tmp_path / elsewhere)
    index = save(tmp_path / "data/index/metadata.csv", as_csv(records()))
    assert [row.name for row in read(index, tmp_path / "cache")] == [str(path) for path in outside.values()]

    shutil.copy(outside["a.mp4"], index.parent)
    first, *others = read(index, tmp_path / "cache")
    assert first.name == str(index.parent / "a.mp4")
    assert [row.error.reason for row in others] == [f"there is no {name} in {index.parent}" for name in [*CAPTIONS][1:]]


def test_a_folder_of_frames_at_the_top_of_a_list_is_not_a_title(tmp_path):
    two_lists(root := tmp_path / "data")
    (root / "walk").mkdir()
    save(root / "videos.txt", "walk\n" + (root / "videos.txt").read_text())
    with pytest.raises(UserError, match=r"has 4 lines and .* has 3"):
        read(root, tmp_path / "cache")


@pytest.mark.parametrize("name", ["metadata.csv", "metadata.jsonl", "metadata.parquet"])
def test_captions_that_look_like_numbers_or_gaps_stay_text(tmp_path, name):
    rows = [{"file_name": clip, "text": text} for clip, text in zip(CAPTIONS, ["001", "NA", "1e3"], strict=True)]
    root = indexed(name, as_csv(rows) if name.endswith("csv") else "\n".join(map(json.dumps, rows)))(tmp_path / "data")
    if name.endswith("parquet"):
        parquet(root / name, rows)
    assert [row.captions for row in read(root, tmp_path / "cache")] == [("001",), ("NA",), ("1e3",)]
