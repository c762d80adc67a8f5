"""One small dataset, written in every layout and as every editor saves it."""

import csv
import io
import json
import pickle
import tarfile
import unicodedata

import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet as pq
import torch
from safetensors.torch import save_file

from reeltune.common.data import layouts
from tests.data.helpers import Encoder, clip, grey, pool, prepare, write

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
    pq.write_table(table.set_column(1, "text", table["text"].dictionary_encode()), root / "a [0].parquet", 1)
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
    "moved with its folder": indexed("metadata.csv", as_csv(records(prefix="/home/someone/data/"))),
    "macOS accents": indexed("metadata.csv", CLEAN.replace("clip é", unicodedata.normalize("NFD", "clip é"))),
}


def everything(clips):
    """All that a loss depends on."""
    batches = [batch for step in (1, 2, 3) for batch in clips.at(step)] + [b for b, _ in clips.at_fixed_noise()]
    return [(b.latents, b.conditioning, b.uniform("sigma"), b.normal("noise")) for b in batches]


def clean_batches(root):
    """The batches of the dataset in its simplest layout, a sidecar folder."""
    sidecars(root / "data")
    clips = prepare(root, root / "data", encoder := Encoder(), batch_size=2)
    assert sorted(encoder.captions) == sorted(["", *CAPTIONS.values()])
    return everything(clips)


def read(source, cache, **options):
    return layouts.read_source(str(source), layouts.ReadOptions(**options), cache)


def contents(rows):
    """Each row's caption and the bytes of its clip, as another process would read them."""
    found = []
    for row in pickle.loads(pickle.dumps(rows)):
        assert row.error is None, row.error
        with row.media["video"].open() as stream:
            found.append((row.captions[0], stream.read()))
    return found
