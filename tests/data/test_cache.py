"""Damaged cache files, and clips that are edited while they are encoded."""

import os
import shutil

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from safetensors.torch import load_file, save_file

from reeltune.common.data import cache
from reeltune.common.data.media import hashing
from reeltune.common.errors import UserError
from tests.data.helpers import Encoder, clip, grey, prepare, report, write
from tests.data.layouts import everything


def filled(root):
    """Encode two clips, and return all that training would read."""
    for number in range(2):
        clip(root / "data", f"{number}.mp4", f"clip {number}", 50 + 50 * number)
    return everything(prepare(root, root / "data"))


def largest_entry(root):
    return max((root / "cache").rglob("*.safetensors"), key=lambda path: path.stat().st_size)


def zero_the_end(path, count):
    path.write_bytes(path.read_bytes()[:-count] + bytes(count))


@settings(max_examples=15)
@given(st.data())
def test_damage_to_any_file_of_the_cache_changes_nothing(tmp_path_factory, data):
    whole = filled(root := tmp_path_factory.mktemp("cache"))
    stored = sorted(path for path in (root / "cache").rglob("*") if path.is_file())
    path = stored[data.draw(st.integers(0, 999)) % len(stored)]
    raw = bytearray(path.read_bytes())
    at = data.draw(st.integers(0, 99_999)) % len(raw)
    raw[at:] = data.draw(st.sampled_from([b"", bytes(len(raw) - at), bytes([raw[at] ^ 1]) + raw[at + 1 :]]))
    path.write_bytes(raw)
    torch.testing.assert_close(everything(prepare(root, root / "data", encoder := Encoder())), whole)
    assert len(encoder.clips) + len(encoder.captions) <= 1


def test_a_cached_start_opens_no_entry_and_a_copied_cache_is_read_once(tmp_path, monkeypatch):
    opened = []
    for name, real in [("_read", cache._read), ("_metadata", cache._metadata)]:
        monkeypatch.setattr(cache, name, lambda path, real=real: opened.append(path) or real(path))

    def start(**flags):
        opened.clear()
        prepare(tmp_path, tmp_path / "data", encoder := Encoder(), **flags)
        return len(opened), encoder.loads

    filled(tmp_path)
    assert start() == (0, [])
    copy = shutil.copytree(tmp_path / "cache", tmp_path / "copy")
    assert [start(cache=copy), start(cache=copy)] == [(5, []), (0, [])]


def test_damage_that_no_timestamp_shows_is_not_trained_on(tmp_path):
    whole = filled(tmp_path)
    clips = prepare(tmp_path, tmp_path / "data")
    zero_the_end(entry := largest_entry(tmp_path), 16)
    with pytest.raises(UserError, match=f"{entry.name} is gone or damaged .*checksum"):
        everything(clips)
    torch.testing.assert_close(everything(prepare(tmp_path, tmp_path / "data")), whole)


def test_entries_from_before_checksums_are_kept_unless_zeroed(tmp_path):
    whole = filled(tmp_path)
    for path in (tmp_path / "cache").rglob("*.safetensors"):
        save_file({name: x.clone() for name, x in load_file(path).items()}, path)
    prepare(tmp_path, tmp_path / "data", encoder := Encoder())
    assert encoder.loads == []
    zero_the_end(largest_entry(tmp_path), 512)
    torch.testing.assert_close(everything(prepare(tmp_path, tmp_path / "data", encoder := Encoder())), whole)
    assert len(encoder.clips) == 1


@pytest.mark.parametrize("name", ["a.mp4", "a/8.png"])
def test_a_clip_edited_during_encoding_is_not_cached_under_its_old_hash(tmp_path, name):
    def save(level):
        (path := tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        write(path, grey(level, step=0)) if name == "a.mp4" else Image.fromarray(grey(level)[0]).save(path)
        os.utime(path, (0, 0))

    class Slow(Encoder):
        def text(self, device):  # captions are encoded after the files are hashed, and before the clips are read
            save(200)
            return super().text(device)

    save(100)
    clip(tmp_path / "data", "b.mp4", None, 100, step=0)
    (tmp_path / "data/b.mp4").write_bytes((tmp_path / "data/b.mp4").read_bytes() + b"\0\0\0\x08free")
    (tmp_path / "data/metadata.csv").write_text(f"video,caption\n{name.partition('/')[0]},a\nb.mp4,b\n")
    assert len(prepare(tmp_path, tmp_path / "data", Slow())) == 1
    assert sum("changed after" in entry.get("reason", "") for entry in report(tmp_path).values()) == 1
    save(100)
    clips = prepare(tmp_path, tmp_path / "data")
    assert [batch.latents.unique().tolist() for step in (1, 2) for batch in clips.at(step)] == [[100], [100]]


@pytest.mark.parametrize("name", ["a.mp4", "a"])
def test_a_copy_with_other_times_is_no_edit(tmp_path, name):
    """As where each node has the data on its own disk."""

    class Copying(Encoder):
        def text(self, device):
            shutil.copytree((tmp_path / "data").rename(tmp_path / "first node"), tmp_path / "data")
            hashing.list_frames.cache_clear()
            return super().text(device)

    write(tmp_path / "data/a.mp4", grey(100)) if name == "a.mp4" else (tmp_path / "data/a").mkdir(parents=True)
    if name == "a":
        Image.fromarray(grey(100)[0]).save(tmp_path / "data/a/0.png")
    (tmp_path / "data/metadata.csv").write_text(f"video,caption\n{name},a\n")
    assert len(prepare(tmp_path, tmp_path / "data", Copying())) == 1


def test_one_stop_repairs_all_damage_that_no_timestamp_shows(tmp_path):
    """As after a power cut, which the index of sound entries outlived."""
    whole, entries = filled(tmp_path), cache.Cache(tmp_path / "cache")
    paths = list(entries.folder.rglob("*.safetensors"))
    for path in paths:
        zero_the_end(path, 16)
    entries.missing([path.stem for path in paths], lambda: None, just_written=True)
    with pytest.raises(UserError, match="gone or damaged"):
        entries.load(paths[0].stem)
    torch.testing.assert_close(everything(prepare(tmp_path, tmp_path / "data")), whole)
