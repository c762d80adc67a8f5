"""One dataset, in every layout and as every editor saves it, must give the same batches."""

import csv
import io
import json
import os
import shutil
import tarfile
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from reeltune.common.data.layouts import columns, sources, tables
from reeltune.common.errors import UserError
from tests.data.helpers import Encoder, clip, grey, pool, prepare, report, write

CAPTIONS = {"a.mp4": "a red ball, rolling; fast", "my clip é.mp4": 'the "blue" square', "猫.mp4": "一只猫 in a café"}


def pixels(name):
    return grey(70 * list(CAPTIONS).index(name))


def clips_in(folder):
    return {name: write(folder / name, pixels(name)) for name in CAPTIONS}


def records(video="video", caption="caption", prefix=""):
    return [{video: prefix + name, caption: words} for name, words in CAPTIONS.items()]


def as_csv(rows, **dialect):
    writer = csv.DictWriter(out := io.StringIO(), list(rows[0]), lineterminator="\n", **dialect)
    writer.writeheader()
    writer.writerows(rows)
    return out.getvalue()


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def sidecars(root, folders=("", "", ""), ending=".mp4", caption_ending=".txt"):
    for folder, (name, caption) in zip(folders, CAPTIONS.items(), strict=True):
        path = write(root / folder / name, pixels(name))
        save(path.rename(path.with_suffix(ending)).with_suffix(caption_ending), caption)


def littered(root):
    sidecars(root, ending=".MP4", caption_ending=".TXT")
    for name in ("._a.MP4", "._a.TXT", ".DS_Store", "__MACOSX/a.mp4", "Thumbs.db"):
        save(root / name, b"\0\5\x16\7")


def indexed(name, content, folder="", give_file=False):
    def make(root):
        clips_in(root / folder)
        path = save(root / name, content)
        return path if give_file else root

    return make


def two_lists(root, encode=str.encode, gap="\n"):
    clips_in(root / "videos")
    save(root / "videos.txt", encode(gap.join(f"videos/{name}" for name in CAPTIONS)))
    save(root / "prompt.txt", encode("\n".join(CAPTIONS.values()) + "\n\n"))


def fastvideo(root):
    rows = [{"path": name, "cap": [caption], "fps": 30, "num_frames": 999} for name, caption in CAPTIONS.items()]
    return indexed("videos2caption.json", json.dumps(rows), "videos")(root)


def merge(root):
    return save(fastvideo(root) / "merge.txt", "data/mine/videos,data/mine/videos2caption.json\n")


def embedded(root):
    paths = clips_in(root.parent / "elsewhere")
    return [{"video": {"bytes": paths[n].read_bytes(), "path": n}, "text": words} for n, words in CAPTIONS.items()]


def parquet(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(rows), path)


def parquet_splits(root):
    rows = embedded(root)
    parquet(root / "data/train-00000-of-00002.parquet", rows[:2])
    parquet(root / "data/train-00001-of-00002.parquet", rows[2:])
    parquet(root / "data/test-00000-of-00001.parquet", [rows[0] | {"text": "held out"}])


def split_folders(root):
    rows = embedded(root)
    parquet(root / "default/training/0000.parquet", rows)
    parquet(root / "default/test/0000.parquet", [rows[0] | {"text": "held out"}])


def long_split_names(root):
    sidecars(root, ("training",) * 3)
    clip(root / "testing", "other.mp4", "held out")


def saved(root):
    import datasets

    train = datasets.Dataset.from_list(embedded(root)).cast_column("video", datasets.Video(decode=False))
    datasets.DatasetDict(train=train, test=train.select([0])).save_to_disk(root)


def videofolder(root):
    indexed("train/metadata.jsonl", "\n".join(map(json.dumps, records("file_name"))), "train")(root)
    clip(root / "test", "other.mp4", "held out")


def one_index_for_all_splits(root):
    indexed("metadata.csv", as_csv(records(prefix="train/")) + "test/other.mp4,held out\n", "train")(root)
    clip(root / "test", "other.mp4", None)


def titled_lists(root):
    two_lists(root)
    for name, title in (("videos.txt", "My clips\n"), ("prompt.txt", "Prompt\n")):
        save(root / name, title + (root / name).read_text())


def webdataset(root, caption=lambda words: (".txt", words)):
    root.mkdir()
    for number, (name, path) in enumerate(clips_in(root.parent / "elsewhere").items()):
        ending, content = caption(CAPTIONS[name])
        with tarfile.open(root / f"shard-{number // 2}.tar", "a") as shard:
            shard.add(path, f"./{number}.mp4")
            shard.add(save(path.with_suffix(ending), content), f"./{number}{ending}")


def tensor_rows(column, convert):
    arrays = {name: convert(pool(pixels(name).copy())).numpy() for name in CAPTIONS}
    return [
        {"file_name": "gone.mp4", "caption": CAPTIONS[name], f"{column}_dtype": "float32"}
        | {f"{column}_bytes": array.tobytes(), f"{column}_shape": array.shape}
        for name, array in arrays.items()
    ]


def latent_column(convert):
    def make(root):
        root.mkdir()
        arrays = np.stack([pool(pixels(name).copy()).contiguous().numpy() for name in CAPTIONS])
        pq.write_table(pa.table({"latents": convert(arrays), "caption": [*CAPTIONS.values()]}), root / "all.parquet")

    return make


def array_feature(arrays):
    import datasets

    features = datasets.Features(latents=datasets.Array4D(arrays.shape[1:], "float16"))
    return datasets.Dataset.from_dict({"latents": arrays}, features).data.column("latents")


def feather(root):
    root.mkdir()
    pyarrow.feather.write_feather(pa.Table.from_pylist(embedded(root)), root / "all.arrow")


def odd_shards(root):
    root.mkdir()
    tags = pa.array([[("fps", 16)]] * 3, pa.map_(pa.string(), pa.int8()))
    table = pa.Table.from_pylist(embedded(root)).append_column("tags", tags)
    pq.write_table(table.set_column(1, "text", table["text"].dictionary_encode()), root / "a::[0].parquet", 1)
    pq.write_table(table.slice(0, 0), root / "empty.parquet")


def latent_files(root):
    root.mkdir()
    a, b, c = (pool(pixels(name).copy()).contiguous() for name in CAPTIONS)
    save_file({"latents": a.bfloat16()}, root / "0.safetensors")
    np.save(root / "1.npy", b.numpy())
    torch.save(c[None], root / "2.pt")
    for number, caption in enumerate(CAPTIONS.values()):
        save(root / f"{number}.txt", caption)


def longlive(root):
    for number, (name, caption) in zip((1, 2, 10), CAPTIONS.items(), strict=True):
        write(root / f"video/walk/{number}.mp4", pixels(name))
        save(root / f"caption/walk/{number}.json", json.dumps({"caption": caption}))
    save(root / "caption/walk/global.json", json.dumps({"caption": "the whole scene"}))
    save(root / "caption/walk/shot_durations.txt", "3, 1 2\n")


def embedded_scene(root):
    parquet(root / "a.parquet", [{"video": [row["video"] for row in embedded(root)], "caption": [*CAPTIONS.values()]}])


SCENES = {
    "LongLive": longlive,
    "a list of paths": indexed("metadata.jsonl", json.dumps({"video": [*CAPTIONS], "caption": [*CAPTIONS.values()]})),
    "videofolder's list": indexed(
        "metadata.jsonl", json.dumps({"file_names": [*CAPTIONS], "text": [*CAPTIONS.values()]})
    ),
    "a list of embedded clips": embedded_scene,
    "scene_id": indexed("metadata.csv", as_csv([row | {"scene_id": 7} for row in records()])),
}
CLEAN = as_csv(records("file_name"))
LAYOUTS = SCENES | {
    "nested": lambda root: sidecars(root, ("x", "x/y", "test")),
    "a folder of trains": lambda root: sidecars(root, ("train", "car", "car")),
    "one index for all splits": one_index_for_all_splits,
    "titled lists": titled_lists,
    "stray zero and colours": indexed("metadata.csv", CLEAN.replace("red", "\x1b[31mred\x1b[0m\0")),
    "upper case and litter": littered,
    "metadata.csv": indexed("metadata.csv", CLEAN),
    "videofolder with splits": videofolder,
    "DiffSynth": indexed("list.json", json.dumps(records("video", "prompt", "clips/")), "clips", give_file=True),
    "musubi": indexed("mine.jsonl", "\n".join(map(json.dumps, records("video_path")))),
    "diffusion-pipe": indexed("captions.json", json.dumps({name: [words] for name, words in CAPTIONS.items()})),
    "two lists": two_lists,
    "two lists from Windows": lambda root: two_lists(root, lambda s: s.replace("/", "\\").encode("utf-16"), "\r\n\r\n"),
    "FastVideo": fastvideo,
    "merge.txt": merge,
    "parquet with paths": lambda root: clips_in(root) and parquet(root / "metadata.parquet", records("file_name")),
    "parquet with bytes": parquet_splits,
    "parquet in split folders": split_folders,
    "training and testing": long_split_names,
    "save_to_disk": saved,
    "webdataset": webdataset,
    "webdataset with json": lambda root: webdataset(root, lambda words: (".json", json.dumps({"prompt": words}))),
    "FastVideo latents": lambda root: parquet(
        root / "combined_parquet_dataset/worker_0/chunk_0.parquet", tensor_rows("vae_latent", lambda x: 2 * x + 1)
    ),
    "own latents": lambda root: parquet(root / "all.parquet", tensor_rows("latents", lambda x: x)),
    "latent arrays": lambda root: parquet(
        root / "all.parquet", [{"latents": pool(pixels(n).copy()).tolist(), "caption": c} for n, c in CAPTIONS.items()]
    ),
    "latent tensors": latent_column(pa.FixedShapeTensorArray.from_numpy_ndarray),
    "latent Array4D": latent_column(array_feature),
    "feather": feather,
    "odd shards": odd_shards,
    "latent files": latent_files,
    "BOM": indexed("metadata.csv", CLEAN.encode("utf-8-sig")),
    "UTF-16 tabs": indexed("metadata.csv", as_csv(records(), delimiter="\t").encode("utf-16")),
    "UTF-16 unmarked": indexed("metadata.csv", CLEAN.encode("utf-16-be")),
    "CRLF and blank rows": indexed("metadata.csv", CLEAN.replace("\n", "\r\n,\r\n\r\n")),
    "semicolons": indexed("Metadata.CSV", "sep=;\n" + as_csv(records("File Name", " CAPTION"), delimiter=";")),
    "title": indexed("metadata.csv", "My clips, May\nvideo\n\n" + CLEAN),
    "no header": indexed("metadata.csv", CLEAN.split("\n", 1)[1]),
    "unquoted commas": indexed("metadata.csv", "video,caption\n" + "\n".join(map(",".join, CAPTIONS.items()))),
    "backslashes and case": indexed("metadata.csv", as_csv(records(prefix=".\\Clips\\")), "clips"),
    "moved from Windows": indexed("metadata.csv", as_csv(records(prefix="C:\\Users\\me\\clips\\")), "clips"),
    "macOS accents": indexed("metadata.csv", CLEAN.replace("clip é", unicodedata.normalize("NFD", "clip é"))),
}


def everything(clips):
    """All that a loss depends on."""
    batches = [batch for step in (1, 2, 3) for batch in clips.at(step)] + [b for b, _ in clips.at_fixed_noise()]
    return [(b.latents, b.conditioning, b.uniform("sigma"), b.normal("noise")) for b in batches]


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    root = tmp_path_factory.mktemp("clean")
    sidecars(root / "data")
    clips = prepare(root, root / "data", encoder := Encoder(), batch_size=2)
    assert sorted(encoder.captions) == sorted(["", *CAPTIONS.values()])
    return everything(clips)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_batches(tmp_path, expected, layout):
    source = LAYOUTS[layout](tmp_path / "data") or tmp_path / "data"
    torch.testing.assert_close(everything(prepare(tmp_path, source, batch_size=2)), expected, rtol=0, atol=0)
    assert [entry["samples"] for entry in report(tmp_path).values()] == [1, 1, 1]


@pytest.mark.parametrize("layout", SCENES)
def test_the_shots_of_a_scene_keep_their_order(tmp_path, layout):
    SCENES[layout](tmp_path / "data")
    rows = sources.read(str(tmp_path / "data"), columns.Wanted(), tmp_path / "cache")
    assert [row.captions[0] for row in rows] == [*CAPTIONS.values()]
    assert rows[0].scene and len({row.scene for row in rows}) == 1


def test_longlive_captions_alone_are_prompts_with_durations(tmp_path):
    longlive(tmp_path)
    rows = sources.read(str(tmp_path / "caption"), columns.Wanted(), tmp_path / "cache")
    assert [(row.media, row.blocks, row.fault) for row in rows] == [({}, blocks, None) for blocks in (3, 1, 2)]


def test_a_hub_id_is_read_from_the_hubs_cache(tmp_path, expected, monkeypatch):
    from huggingface_hub import constants

    repository = tmp_path / "hub/datasets--someone--clips"
    parquet_splits(repository / "snapshots" / ("a" * 40))
    save(repository / "refs/main", "a" * 40)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(everything(prepare(tmp_path, "someone/clips", batch_size=2)), expected)
    with pytest.raises(UserError, match="no such folder or file, and the Hub"):
        prepare(tmp_path, "someone/other")


def test_an_imagefolder_and_its_parquet_agree(tmp_path):
    import datasets
    from PIL import Image

    (tmp_path / "data").mkdir()
    Image.fromarray(grey(90)[0]).save(tmp_path / "data/a.png")
    save(tmp_path / "data/metadata.csv", "file_name,text\na.png,grey\n")
    images = datasets.Dataset.from_dict({"image": [Image.fromarray(grey(90)[0])], "text": ["grey"]})
    images.to_parquet(tmp_path / "images.parquet")
    for source in ("data", "images.parquet"):
        [batch] = prepare(tmp_path, tmp_path / source).at(1)
        assert torch.equal(batch.latents, torch.full((1, 3, 1, 4, 4), 90.0))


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


def test_rows_that_name_no_local_file_are_rejected_alone(tmp_path):
    rows = "video,caption\na.mp4,good\ngone.mp4,x\nhttps://example.invalid/b.mp4,x\n,x\n猫.mp4,\n"
    assert len(prepare(tmp_path, indexed("metadata.csv", rows)(tmp_path / "data"))) == 1
    reasons = {name: entry.get("reason", "") for name, entry in report(tmp_path).items()}
    assert "there is no gone.mp4" in reasons["metadata.csv, row 2"]
    assert "only local files" in reasons["metadata.csv, row 3"]
    assert "video is empty" in reasons["metadata.csv, row 4"]
    assert "caption is empty" in reasons["猫.mp4"]
    assert "no row for it" in reasons["my clip é.mp4"]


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
    torch.testing.assert_close(everything(prepare(tmp_path, root, batch_size=2)), expected)
    second = save(root / "more.json", json.dumps(records()))
    with pytest.raises(UserError, match=r"more than one index: more.json and pets.csv"):
        prepare(tmp_path, root, trigger="SKS")
    second.unlink()
    save(root / "a.txt", "one sidecar")
    assert len(prepare(tmp_path, root)) == 1
    assert "pets.csv, give it as --data" in "".join(capsys.readouterr())


def test_a_missing_value_from_pandas_is_no_caption(tmp_path):
    rows = [
        {"video": "a.mp4", "caption": float("nan")},
        {"video": "猫.mp4", "caption": "a cat", "scene_id": float("nan")},
    ]
    prepare(tmp_path, indexed("metadata.json", json.dumps(rows))(tmp_path / "data"), encoder := Encoder())
    assert encoder.captions == ["", "a cat"]


@pytest.mark.parametrize(
    ("content", "reason"),
    [
        (r"{\rtf1\ansi a cat}", "rich text"),
        ("PK\3\4", "document"),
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


@given(
    st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\0\ufeff\x1a"), max_size=20), min_size=1),
    st.sampled_from(",;\t|"),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"]),
)
def test_any_caption_survives_any_dialect(tmp_path_factory, captions, delimiter, encoding):
    rows = [{"video": f"{number}.mp4", "caption": caption} for number, caption in enumerate(captions)]
    content = as_csv(rows, delimiter=delimiter, quoting=csv.QUOTE_ALL).encode(encoding)
    read = tables.read(save(tmp_path_factory.mktemp("t") / "a.csv", content), {"video", "caption"})
    assert [(r["video"], r["caption"].split()) for r in read] == [(r["video"], r["caption"].split()) for r in rows]
