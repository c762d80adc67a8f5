"""The contact sheet, its checks of footage, and the summary that a dry run prints."""

import base64
import io
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reeltune import ASSETS
from reeltune.common.data import contact_sheet
from reeltune.common.data.media import quality, video
from tests.data import test_masks
from tests.data.helpers import Encoder, clip, grey, prepare, write


def pan(seed, frames=9, height=32, width=48):
    """A camera that pans over a smooth, bright scene."""
    coarse = np.random.default_rng(seed).integers(40, 256, (4, 10, 3), np.uint8)
    scene = np.asarray(Image.fromarray(coarse).resize((width + frames, height), Image.Resampling.BILINEAR))
    return np.stack([scene[:, n : n + width] for n in range(frames)])


def sheet(root):
    return (root / "run" / contact_sheet.FILE).read_text()


def strips(page):
    return [np.asarray(Image.open(io.BytesIO(base64.b64decode(text)))) for text in re.findall(r'base64,([^"]+)', page)]


@given(st.integers(0, 999), st.integers(1, 8), st.integers(0, 12), st.integers(0, 12))
def test_cuts_and_bars_are_found_where_they_are(seed, at, rows, columns):
    assert quality.find_cuts(pan(seed)) == []
    frames = np.concatenate([pan(seed)[:at], pan(seed + 1000)[at:]])
    assert quality.find_cuts(frames) == [at]
    boxed = np.pad(frames, ((0, 0), (rows, rows), (columns, columns), (0, 0)), constant_values=10)
    assert quality.find_bars(boxed) == (rows, rows, columns, columns)


def test_a_night_sky_an_object_on_black_and_a_flash_are_no_faults():
    night, flash = pan(0), pan(0)
    night[:, :12], flash[4] = 5, 255
    y, x = np.ogrid[-32:32, -32:32]
    ball = np.broadcast_to(((x**2 + y**2 < 24**2) * np.uint8(200))[None, :, :, None], (3, 64, 64, 3))
    assert quality.find_bars(night) == quality.find_bars(ball) == quality.find_bars(0 * ball) == (0, 0, 0, 0)
    assert quality.find_cuts(flash) == []
    assert [quality.is_black(frame) for frame in (night[0], ball[0], ball[0] // 10)] == [False, False, True]


def test_a_cut_between_two_fast_pans_is_found():
    fast = [pan(seed, 30, 128, 128)[::6] for seed in (0, 1)]
    assert quality.find_cuts(np.concatenate(fast)) == [5]


def test_a_dry_run_warns_of_cuts_bars_and_black_frames(tmp_path, capsys):
    film = np.concatenate([0 * pan(0), pan(1)[:4], pan(2, 14)])
    write(tmp_path / "data/film.mp4", np.pad(film, ((0, 0), (8, 8), (0, 0), (0, 0))))
    write(tmp_path / "data/clean.mp4", pan(3))
    prepare(tmp_path, tmp_path / "data", trigger="x", buckets=True, dry_run=True)
    warning = capsys.readouterr().err
    assert "Of the 4 samples on the contact sheet, 1 has black frames, 1 has a cut, 2 have black bars" in warning
    assert "recipes/prepare_clips.py" in warning
    marks = [re.findall("<mark>(.*?)</mark>", card) for card in sheet(tmp_path).split("<figure>")[1:]]
    assert marks == [[], ["all black"], ["a cut at frame 4", "black bars"], ["black bars"]]


def test_the_demo_clips_get_no_warning(tmp_path, capsys):
    prepare(tmp_path, ASSETS / "demo", dry_run=True)
    assert (capsys.readouterr().err.count("warning"), "<mark>" in sheet(tmp_path)) == (0, False)


def test_it_shows_the_crop_and_the_mask_and_captions_stay_text(tmp_path):
    frames = np.zeros((9, 32, 96, 3), np.uint8)
    frames[:, :, 32:64] = grey(100, step=10)
    write(tmp_path / "data/<b>.mp4", frames).with_suffix(".txt").write_text(
        "</section><script>alert(1)</script> {{ 1 }}"
    )
    Image.fromarray(np.broadcast_to(np.arange(96) < 48, (32, 96))).save(tmp_path / "data/<b>.mask.png")
    test_masks.prepare(tmp_path, dry_run=True)
    section = contact_sheet.section(tmp_path / "run")
    assert "&lt;/section&gt;&lt;script&gt;alert(1)&lt;/script&gt; {{ 1 }}" in section
    assert ("<script" in section, "<b>" in section, "&lt;b&gt;.mp4" in section) == (False, False, True)
    plain, masked = (strip[16, :, 1].astype(int) for strip in strips(section))
    assert plain[8::34] == pytest.approx([100, 120, 140, 160, 180], abs=6)
    assert masked[8::34] == pytest.approx(plain[8::34], abs=8)
    assert masked[24::34].max() < 50
    assert contact_sheet.section(tmp_path) == ""


def test_its_cost_is_bounded_and_paid_once(tmp_path, monkeypatch):
    write(tmp_path / "long/a.mp4", grey(30, 200, step=1))
    clip(tmp_path / "small", "rare.mp4", "rare", 50, frames=1)
    reads, read = [], video.read
    monkeypatch.setattr(video, "read", lambda *args: reads.append(1) or read(*args))
    for _ in range(2):
        prepare(tmp_path, [tmp_path / "long", tmp_path / "small"], trigger="x", buckets=True, frames=1, dry_run=True)
        assert len(reads) == len(strips(sheet(tmp_path))) == 32
    assert "rare.mp4" in sheet(tmp_path)


def test_the_summary_counts_repeats_and_tells_of_unused_footage(tmp_path, capsys):
    for number in range(5):
        clip(tmp_path / "data", f"{number}.mp4", "a", 40, width=34 + 2 * number)
    clip(tmp_path / "data", "film.mp4", "film", 40, frames=96)
    clips = prepare(tmp_path, tmp_path / "data", repeats=(4,), dry_run=True, batch_size=5)
    printed = capsys.readouterr().out
    assert "6 of 9x32x32 (24 with repeats); 24 in an epoch" in printed
    assert re.search(r"only 0\.6 of the 6\.0 s of \S*film\.mp4 are used\.", printed)
    assert json.loads((tmp_path / "run/data_report.json").read_text())["samples_per_epoch"] == 24
    assert [clips.steps_for(epochs) for epochs in (1, 5)] == [5, 24]
    prepare(tmp_path, tmp_path / "data", buckets=True, dry_run=True)
    assert "unused" not in capsys.readouterr().out


@pytest.mark.parametrize("holdout", [1, 2])
def test_a_holdout_that_takes_most_samples_is_warned_of(tmp_path, capsys, holdout):
    for number in range(3):
        clip(tmp_path / "data", f"{number}.mp4", "a", 40 + number, frames=18)
    prepare(tmp_path, tmp_path / "data", Encoder(), holdout=holdout, buckets=True, dry_run=True)
    assert ("--holdout 2 takes 4 of the 6 samples" in capsys.readouterr().err) == (holdout == 2)
