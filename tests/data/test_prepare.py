"""The report, the cache, buckets and prompts."""

import json
import os
import pickle
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reeltune.common import data
from reeltune.common.data.layouts import text
from reeltune.common.data.media import video
from reeltune.common.data.samples import bucket_shapes
from reeltune.common.data.store import Store
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from tests.data.helpers import CPU, Encoder, clip, embed, grey, prepare, report, write
from tests.data.layouts import everything, parquet_splits


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        clip(tmp_path / "data", f"{number}.mp4", f"clip {number}", 50 * number)
    return tmp_path / "data"


def levels(latents):
    return latents[0, 0, :, 0, 0].round().int().tolist()


def test_the_report_names_each_file_and_bad_ones_do_not_stop_the_run(tmp_path, folder, capsys):
    clip(folder, "short.mp4", "short", frames=7)
    clip(folder, "odd.mp4", "odd", height=35, width=71)
    clip(folder, "long.mp4", "long", frames=40)
    write(folder / "fast.mp4", grey(0, 18), fps=32)
    clip(folder, "uncaptioned.mp4", None)
    clip(folder, "legacy.mp4", None).with_suffix(".txt").write_bytes("café".encode("cp1252"))
    clip(folder, "wordy.mp4", "word " * 30_000)
    (folder / "corrupt.mp4").write_bytes(b"not a video" * 20)
    (folder / "empty.mov").touch()
    (folder / "torn.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    (folder / "dangling.mp4").symlink_to(folder / "nowhere")
    os.mkfifo(folder / "pipe.mp4")
    np.save(folder / "nan.npy", np.full((3, 1, 4, 4), np.nan))
    np.save(folder / "foreign.npy", np.zeros((16, 1, 4, 4)))
    for name in ("fast", "corrupt", "empty", "torn", "dangling", "pipe", "nan", "foreign"):
        (folder / f"{name}.txt").write_text(name)

    assert len(prepare(tmp_path, folder, encoder := Encoder(), dry_run=True)) == 7
    assert encoder.loads == []
    entries = report(tmp_path)
    for name, status, reason in [
        ("0.mp4", "kept", ""),
        ("short.mp4", "changed", "trained at 5 of its 7 frames"),
        ("odd.mp4", "changed", "from 35x71 to 32x32, cropping 51% (--buckets"),
        ("long.mp4", "changed", "first 9 of 40 frames are used (--buckets"),
        ("fast.mp4", "changed", "from 32 to 16 fps"),
        ("uncaptioned.mp4", "rejected", "no caption"),
        ("legacy.mp4", "rejected", "legacy encoding"),
        ("wordy.mp4", "rejected", "longer than 100,000"),
        ("corrupt.mp4", "rejected", "not a video"),
        ("empty.mov", "rejected", "not a video"),
        ("torn.png", "rejected", "damaged"),
        ("dangling.mp4", "rejected", "cannot be read"),
        ("pipe.mp4", "rejected", "not a regular file"),
        ("nan.npy", "rejected", "NaN"),
        ("foreign.npy", "rejected", "this model takes [3,"),
    ]:
        entry = entries[name]
        assert (entry["status"], reason in entry.get("reason", "")) == (status, True), entry
        assert bool(entry.get("fix")) == (status == "rejected")
    assert "3 kept, 4 changed, 10 rejected" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"height": 40}, "--height 40 .* Use 32 or 48"),
        ({"width": 0}, "--width 0 .* Use 16"),
        ({"frames": 10}, "--frames 10 .* Use 9 or 13"),
        ({"repeats": (1, 2)}, "--repeats"),
        ({"batch_size": 0}, "--batch-size"),
        ({"caption_dropout": 10}, "--caption-dropout"),
        ({"holdout": 3}, "leaves none of the 3"),
        ({"holdout": float("nan")}, "--holdout"),
        ({"holdout": 1, "val_data": "x"}, "Give one"),
        ({"val_data": "/no/such/folder"}, "--val-data /no/such/folder: no such folder"),
        ({"prompts": Path("none.txt")}, "--prompts none.txt"),
    ],
)
def test_bad_flags_are_refused_before_anything_loads(tmp_path, folder, flags, message):
    with pytest.raises(UserError, match=message):
        prepare(tmp_path, folder, encoder := Encoder(), **flags)
    assert encoder.loads == []


def test_nothing_usable_is_an_error_with_the_fix(tmp_path):
    (tmp_path / "data").mkdir()
    with pytest.raises(UserError, match="has no clips"):
        prepare(tmp_path, tmp_path / "data")
    clip(tmp_path / "data", "a.mp4", None)
    with pytest.raises(UserError, match=r"No clip of --data is usable.*a\.txt, or give --trigger"):
        prepare(tmp_path, tmp_path / "data")
    assert report(tmp_path)["a.mp4"]["status"] == "rejected"


def test_only_what_changed_is_encoded_again(tmp_path, folder, monkeypatch):
    def work(source=folder, encoder=None, **flags):
        fingerprints.append(prepare(tmp_path, source, encoder := encoder or Encoder(), **flags).fingerprint)
        assert encoder.loaded == 0
        assert len(encoder.loads) == bool(encoder.captions) + bool(encoder.clips)
        return encoder.captions, len(encoder.clips)

    fingerprints = []
    assert work() == (["", "clip 0", "clip 1", "clip 2"], 3)
    with monkeypatch.context() as patch:
        patch.delattr(video, "probe")  # a file in the index is not opened
        patch.delattr(text, "read_caption")
        assert work() == ([], 0)
    assert work(shutil.copytree(folder, tmp_path / "moved")) == ([], 0)
    assert len(set(fingerprints)) == 1
    (folder / "1.txt").write_text("edited")
    assert work() == (["edited"], 0)
    before = (folder / "2.mp4").stat()
    write(folder / "2.mp4", grey(101))
    os.utime(folder / "2.mp4", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert work() == ([], 1)
    assert len(set(fingerprints)) == 3
    assert work(frames=5) == work(width=16) == work(encoder=Encoder(fps=8)) == ([], 3)
    other = Encoder()
    other.video_identity = "another VAE"
    assert work(encoder=other) == ([], 3)
    other = Encoder()
    other.text_identity = "another text encoder"
    assert work(encoder=other) == (["", "clip 0", "clip 2", "edited"], 0)


def test_an_interrupted_encode_carries_on_and_a_truncated_entry_is_made_again(tmp_path, folder):
    class Interrupted(Encoder):
        def encode(self, media):
            if len(self.clips) == 2:
                raise KeyboardInterrupt
            return super().encode(media)

    with pytest.raises(KeyboardInterrupt):
        prepare(tmp_path, folder, Interrupted())
    whole = everything(prepare(tmp_path, folder, encoder := Encoder()))
    assert (encoder.captions, len(encoder.clips)) == ([], 1)
    entry = max((tmp_path / "cache").rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    entry.write_bytes(entry.read_bytes()[:-1])
    torch.testing.assert_close(everything(prepare(tmp_path, folder, encoder := Encoder())), whole)
    assert len(encoder.clips) == 1


def test_non_finite_latents_are_not_cached(tmp_path, folder):
    class Faulty(Encoder):
        def encode(self, media):
            return {"latents": super().encode(media)["latents"].log()}  # clip 0 has a black frame

    assert len(prepare(tmp_path, folder, Faulty())) == 2
    assert "NaN" in report(tmp_path)["0.mp4"]["reason"]
    assert len(prepare(tmp_path, folder, encoder := Encoder())) == 3
    assert len(encoder.clips) == 1


def test_latents_made_in_tiles_serve_only_runs_with_no_more_memory(tmp_path, folder, monkeypatch):
    class Tiling(Encoder):
        def encode(self, media):
            return {"latents": super().encode(media)["latents"] + 0.25, "tiled": torch.tensor(True)}

    def start(encoder, gib):
        monkeypatch.setattr(Store, "_device_memory", int(gib * 2**30))
        [batch] = prepare(tmp_path, folder, encoder).at(1)
        assert "tiled" not in batch.conditioning
        return len(encoder.clips), bool(batch.latents.frac().any())

    assert [start(Tiling(), gib) for gib in (8, 8, 8.5, 6)] == [(3, True), (0, True), (0, True), (0, True)]
    assert start(Encoder(), 24) == (3, False)
    assert start(Tiling(), 8) == (0, False)


def test_the_next_clip_is_decoded_while_one_is_encoded(tmp_path, folder, monkeypatch):
    prepare(tmp_path, folder, dry_run=True)  # so that the contact sheet is made by now
    decoded, read = threading.Semaphore(0), video.read
    monkeypatch.setattr(video, "read", lambda *args: (read(*args), decoded.release())[0])

    class Waiting(Encoder):
        def encode(self, media):
            assert self.clips or (decoded.acquire(timeout=30) and decoded.acquire(timeout=30))
            return super().encode(media)

    assert len(prepare(tmp_path, folder, Waiting())) == 3


@pytest.mark.parametrize("shared_cache", [True, False])
def test_ranks_share_the_encoding(tmp_path, shared_cache):
    """Two threads stand in for ranks, and exchange pickles as processes do."""
    parquet_splits(tmp_path / "data")
    barrier, posted, results = threading.Barrier(2, timeout=60), {}, {}

    class Rank(World):
        def gather_objects(self, obj, phase):
            posted[self.rank] = pickle.dumps(obj)
            barrier.wait()
            gathered = [pickle.loads(posted[rank]) for rank in (0, 1)]
            barrier.wait()
            return gathered

    def run(rank):
        try:
            cache = tmp_path / f"cache{0 if shared_cache else rank}"
            results[rank] = prepare(tmp_path, tmp_path / "data", encoders[rank], Rank(CPU, rank, 2), cache=cache)
        except UserError as error:
            results[rank] = error

    encoders = [Encoder(), Encoder()]
    threads = [threading.Thread(target=run, args=(rank,)) for rank in (0, 1)]
    [thread.start() for thread in threads]
    [thread.join() for thread in threads]
    assert [(len(e.captions), len(e.clips)) for e in encoders] == [(2, 2), (2, 1)]
    if shared_cache:
        [whole] = prepare(tmp_path, tmp_path / "data", batch_size=2).at(1)
        assert torch.equal(torch.cat([next(results[rank].at(1)).latents for rank in (0, 1)]), whole.latents)
    else:
        assert all("shared file system" in str(results[rank]) for rank in (0, 1))


def test_buckets_train_on_every_shape_still_and_window(tmp_path):
    root = tmp_path / "data"
    clip(root, "wide.mp4", "wide", 100, height=32, width=64)
    clip(root, "tall.mp4", "tall", 150, height=64, width=32, frames=6)
    clip(root, "long.mp4", "long", 0, frames=24)
    Image.fromarray(grey(200)[0]).save(root / "still.png")
    (root / "still.txt").write_text("still")
    clips = prepare(tmp_path, root, buckets=True, height=32, width=64)
    trained = {(b.latents.shape[3:], *levels(b.latents)) for step in range(1, 7) for b in clips.at(step)}
    assert trained == {
        ((4, 8), 100, 108, 116),
        ((8, 4), 150, 158),
        ((4, 4), 200),
        *(((4, 4), first, first + 8, first + 16) for first in (0, 18, 30)),
    }
    assert clips.largest().latents.shape == (1, 3, 3, 4, 8)


@given(st.integers(1, 90), st.integers(1, 90), st.sampled_from([16, 32]))
def test_bucket_shapes_keep_to_the_budget(rows, columns, multiple):
    for height, width in bucket_shapes(rows * multiple, columns * multiple, multiple):
        assert 0 < height * width <= rows * columns * multiple**2
        assert height % multiple == width % multiple == 0


def test_repeats_trigger_and_caption_lists(tmp_path, folder):
    (folder / "1.txt").write_text("a SKS, already")
    (folder / "2.txt").unlink()
    clip(tmp_path / "more", "0.mp4", None, 200)
    (tmp_path / "more/captions.json").write_text(json.dumps({"0.mp4": ["one", "or two words"]}))
    clips = prepare(tmp_path, [folder, tmp_path / "more"], encoder := Encoder(), repeats=(1, 3), trigger="SKS")
    assert set(encoder.captions) == {"", "SKS clip 0", "a SKS, already", "SKS", "SKS one", "SKS or two words"}
    batches = [batch for step in range(1, 25) for batch in clips.at(step)]
    assert sorted(levels(b.latents)[0] for b in batches[:6]) == [0, 50, 100, 200, 200, 200]
    assert {int(b.conditioning["text_lengths"]) for b in batches if levels(b.latents)[0] == 200} == {3, 5}


def test_no_window_or_copy_of_a_held_out_clip_is_trained_on(tmp_path):
    for number in range(4):
        path = clip(tmp_path / "data", f"{number}.mp4", f"clip {number}", 50 * number, frames=18)
        shutil.copy(path, tmp_path / f"data/copy{number}.mp4")
    clips = prepare(tmp_path, tmp_path / "data", buckets=True, holdout=0.25, trigger="x")
    trained = {levels(batch.latents)[0] // 50 for step in range(1, 13) for batch in clips.at(step)}
    held = {levels(batch.latents)[0] // 50 for batch, _ in clips.at_fixed_noise()}
    assert (len(trained), len(held), len(trained | held), clips.eval_name) == (3, 1, 4, "val_loss")
    assert prepare(tmp_path, tmp_path / "data").eval_name == "train_clips_loss"


def test_a_control_video_is_cut_at_the_same_instants_and_references_batch_apart(tmp_path):
    root = tmp_path / "data"
    for name in "abc":
        clip(root, f"{name}.mp4", name, frames=18)
    for name in "ab":
        write(root / f"{name}.control_video.mp4", grey(100, 36, step=1), fps=32)
    Image.fromarray(grey(77)[0]).save(root / "a.reference_image.png")
    (tmp_path / "index.csv").write_text(
        "video,prompt,control_video,reference_image\ndata/a.mp4,a,data/a.control_video.mp4,data/a.reference_image.png\n"
        "data/b.mp4,b,data/b.control_video.mp4,\ndata/c.mp4,c,,\n"
    )
    for source in (root, tmp_path / "index.csv"):
        clips = prepare(tmp_path, source, Encoder(("control_video",), ("reference_image",)), buckets=True, batch_size=2)
        assert "no control_video" in report(tmp_path)["c.mp4"]["reason"]
        batches = [batch for step in (1, 2) for batch in clips.at(step)]
        for batch in batches:
            assert torch.equal(batch.conditioning["control_video"], batch.latents + 100)
            assert {"a.mp4" in name for name in batch.names} == {"reference_image" in batch.conditioning}
        assert {"reference_image" in batch.conditioning for batch in batches} == {True, False}
        assert [levels(prompt.conditioning["control_video"]) for prompt in clips.prompts] == [[100, 108, 116]] * 2
        assert levels(clips.prompts[0].conditioning["reference_image"]) == [77]


def test_prompts_alone_are_data_only_where_the_recipe_says_so(tmp_path):
    (tmp_path / "prompts.txt").write_text("a cat\n\na big dog\n")
    with pytest.raises(UserError, match="captions but no clips"):
        prepare(tmp_path, tmp_path / "prompts.txt")
    clips = prepare(tmp_path, tmp_path / "prompts.txt", encoder := Encoder(), prompts_only_ok=True, batch_size=2)
    [batch] = clips.at(1)
    assert (clips.has_video, encoder.loads, sorted(batch.conditioning["text_lengths"].tolist())) == (
        False,
        ["text"],
        [3, 4],
    )
    assert torch.equal(batch.latents, torch.zeros(2, 3, 3, 4, 4))


def test_sample_prompts_come_from_captions_or_lines(tmp_path, folder):
    assert [prompt.caption for prompt in prepare(tmp_path, folder).prompts] == ["clip 0", "clip 1"]
    assert prepare(tmp_path, folder, sample_every=0).prompts == []
    (tmp_path / "p.txt").write_text("first one\r\n\r\nsecond\r\n", encoding="utf-16")
    clips = prepare(tmp_path, folder, prompts=tmp_path / "p.txt", negative_prompt="blur")
    assert [prompt.caption for prompt in clips.prompts] == ["first one", "second"]
    assert torch.equal(clips.prompts[0].conditioning["text"][0], embed("first one"))
    assert torch.equal(clips.prompts[0].negative["text"][0], embed("blur"))
    torch.testing.assert_close(clips.negative, clips.prompts[1].negative)


def test_validation_json_gives_sizes_steps_and_start_images(tmp_path, folder):
    Image.fromarray(grey(77)[0]).save(tmp_path / "start.png")
    rows = [
        {"caption": "own", "image_path": "start.png", "num_inference_steps": 7, "width": 64, "num_frames": 5},
        {"caption": "of a video", "image_path": None, "video_path": "data/2.mp4"},
        {"caption": "borrowed", "image_path": ""},
    ]
    (path := tmp_path / "validation.json").write_text(json.dumps({"data": rows}))
    prompts = prepare(tmp_path, folder, Encoder(needs_image=True), prompts=path).prompts
    assert [(p.latent_shape, p.steps, levels(p.negative["image"])) for p in prompts] == [
        ((3, 2, 4, 8), 7, [77]),
        ((3, 3, 4, 4), None, [100]),
        ((3, 3, 4, 4), None, [100]),
    ]
    default = prepare(tmp_path, folder, Encoder(needs_image=True)).prompts
    assert [(p.caption, levels(p.conditioning["image"])) for p in default] == [("clip 0", [0]), ("clip 1", [50])]
    for row, message in [({"height": 50}, "prompt 1: height 50"), ({"image_path": "no.png"}, "there is no no.png")]:
        path.write_text(json.dumps({"data": [{"caption": "x"} | row]}))
        with pytest.raises(UserError, match=message):
            prepare(tmp_path, folder, Encoder(needs_image=True), prompts=path)


def test_prompts_outside_a_run(folder):
    size, media = {"frames": 5, "height": 32, "width": 32}, {"image": folder / "1.mp4"}
    [prompt] = data.encode_prompts(Encoder(needs_image=True), CPU, ["a cat"], **size, media=media)
    assert (levels(prompt.conditioning["image"]), prompt.latent_shape) == ([50], (3, 2, 4, 4))
    with pytest.raises(UserError, match="needs --image"):
        data.encode_prompts(Encoder(needs_image=True), CPU, ["a cat"], **size)
    with pytest.raises(UserError, match="does not take --image"):
        data.encode_prompts(Encoder(), CPU, ["a cat"], **size, media=media)


def test_loading_an_encoder_leaves_the_global_generator_as_a_full_cache_does(tmp_path, folder):
    class Initialising(Encoder):
        def text(self, device):
            torch.rand(1)
            return super().text(device)

    before = torch.get_rng_state()
    prepare(tmp_path, folder, Initialising())
    assert torch.equal(torch.get_rng_state(), before)
