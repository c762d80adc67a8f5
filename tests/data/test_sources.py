"""Settings for each source: in --data itself, and in musubi-tuner's and diffusion-pipe's dataset.toml."""

import json
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from reeltune.common import data
from reeltune.common.data.layouts import read_dataset_toml
from reeltune.common.data.source import Source
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from tests.data.helpers import CPU, Encoder, clip, embed, report
from tests.data.layouts import save


@pytest.fixture
def root(tmp_path):
    clip(tmp_path / "mixed", "long.mp4", "a video", frames=18, width=64)
    Image.new("RGB", (64, 32), "red").save(tmp_path / "mixed/still.png")
    save(tmp_path / "mixed/still.txt", "a still")
    clip(tmp_path / "other", "b.mp4", "[trigger] a dog", first=100)
    return tmp_path


def epoch(root, *entries, steps, **flags):
    """How often each (file, frames, height, width) comes up, the batches, and the encoded captions."""
    words = tuple(json.dumps(e, default=str) if isinstance(e, dict) else str(e) for e in entries)
    cfg = data.LossConfig(data=words, cache=root / "cache", output=root / "run", sample_every=0, **flags)
    clips = data.prepare(cfg, encoder := Encoder(), World.single(CPU))
    batches = [batch for step in range(1, steps + 1) for batch in clips.at(step)]
    sizes = [
        (Path(b.names[0]).name, 4 * b.latents.shape[2] - 3, *(8 * n for n in b.latents.shape[3:])) for b in batches
    ]
    return Counter(sizes), batches, set(encoder.captions) - {""}


def test_each_source_has_its_own_size_repeats_and_trigger(root):
    own = {"path": root / "mixed", "height": 16, "frames": 5, "repeats": 2, "trigger": "007"}
    seen, _, texts = epoch(root, own, root / "other", steps=5, trigger="SKS")
    assert seen == {("long.mp4", 5, 16, 32): 2, ("still.png", 1, 16, 32): 2, ("b.mp4", 9, 32, 32): 1}
    assert texts == {"007 a video", "007 a still", "SKS a dog"}


def test_a_regularisation_source_gets_no_trigger_and_the_class_word_replaces_it_elsewhere(root):
    entries = root / "mixed/long.mp4", {"path": root / "other", "regularization": True}
    _, batches, texts = epoch(root, *entries, steps=2, trigger="SKS", class_word="my pet", preserve=1)
    assert texts == {"SKS a video", "my pet a video", "my pet a dog"}
    [batch] = [batch for batch in batches if batch.names[0].endswith("long.mp4")]
    assert batch.conditioning["text"][0].equal(embed("SKS a video"))
    assert batch.class_conditioning["text"][0].equal(embed("my pet a video"))


@pytest.mark.parametrize(
    ("entry", "flags", "message"),
    [
        ("{path: a, repeat: 2}", {}, "unknown setting `repeat`. Did you mean `repeats`"),
        ("{path: a, repeats: 0}", {}, "its `repeats` is 0; it must be a whole number"),
        ("{path: a, buckets: maybe}", {}, "true or false"),
        ("{path: a, trigger: [x]}", {}, "text, in quotes"),
        ("{path: a, frames: 1, frames: 5}", {}, "each key once"),
        ("{path: a", {}, "is not a mapping"),
        ("{frames: 5}", {}, "has no `path`"),
        ("{path: a, frames: 8}", {}, r"a: its frames 8 is not of the form 4n \+ 1.*Use 5 or 9"),
        ("{path: a, regularisation: true, trigger: x}", {}, "gets no trigger word"),
        ("{path: a, regularisation: true}", {}, "Every source of --data is for regularisation"),
        ("a", {"preserve": 1}, "Give --trigger"),
    ],
)
def test_a_bad_setting_is_refused_before_any_file_is_read(entry, flags, message):
    with pytest.raises(UserError, match=message):
        data.LossConfig(data=(entry,), **flags).check(Encoder().spec)


def test_a_config_lists_its_paths_with_their_repeats():
    assert data.DataConfig(data=("a", "{path: b, repeats: 3}")).sources() == [("a", 1), ("b", 3)]


TEXT = st.text(st.characters(codec="utf-8", categories=["L", "N", "P", "S"]), min_size=1, max_size=8)


@given(st.builds(Source, path=TEXT, trigger=st.none() | TEXT, repeats=st.integers(1, 9), buckets=st.booleans()))
def test_settings_survive_config_yaml(source):
    [saved] = data.DataConfig(data=(source,)).data_settings()
    assert Source.parse(json.dumps(saved, ensure_ascii=False)) == source.absolute()


MUSUBI = """
[general]
resolution = [70, 32]
caption_extension = ".cap"
batch_size = 2
bucket_no_upscale = false

[[datasets]]
video_directory = "mixed"
cache_directory = "mixed/cache"
target_frames = [1, 6]
enable_bucket = true

[[datasets]]
image_directory = 'mixed'
resolution = 16
num_repeats = 3
caption_extension = ".txt"

[[datasets]]
video_directory = "mixed"
target_frames = [9]
frame_extraction = "chunk"
"""


def test_musubi_tuners_file(root, capsys):
    save(root / "mixed/long.cap", "its own caption")
    save(root / "mixed/long_0064x0032_wan.safetensors", "its cache")
    clip(root / "mixed/unused", "c.mp4", "in a subfolder")
    seen, _, texts = epoch(root, save(root / "dataset.toml", "\ufeff" + MUSUBI), steps=7)
    assert seen == {
        ("long.mp4", 1, 32, 64): 1,
        ("long.mp4", 5, 32, 64): 1,
        ("still.png", 1, 16, 16): 3,
        ("long.mp4", 9, 32, 64): 1,
        ("long.mp4 from frame 9", 9, 32, 64): 1,
    }
    assert texts == {"its own caption", "a still"} and report(root).keys() == {"long.mp4", "still.png"}
    assert "not honoured: batch_size (use --batch-size); cache_directory (use --cache).\n" in capsys.readouterr().err


DIFFUSION_PIPE = """
resolutions = [[64, 16], 16]
frame_buckets = [1, 5]
num_ar_buckets = 7

[[directory]]
path = 'mixed'
mask_path = 'mixed/m'
caption_prefix = 'ink, '
num_repeats = 2
shuffle_tags = true
"""


def test_diffusion_pipes_file(root, capsys):
    (root / "mixed/m").mkdir()
    Image.new("L", (64, 32), 51).save(root / "mixed/m/long.png")
    seen, batches, texts = epoch(root, {"path": save(root / "d.toml", DIFFUSION_PIPE), "trigger": "SKS"}, steps=8)
    assert seen == {(name, n, side, side): 2 for name, n in (("long.mp4", 5), ("still.png", 1)) for side in (16, 32)}
    assert texts == {"SKS ink, a video", "SKS ink, a still"}
    for batch in batches:
        weight = 1 if batch.loss_mask is None else batch.loss_mask.mean().item()
        assert weight == pytest.approx(0.2 if "long" in batch.names[0] else 1, abs=0.005)
    warning = capsys.readouterr().err
    assert "num_ar_buckets (" in warning and "shuffle_tags" in warning and "frame_buckets" not in warning


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[[datasets]]\nvideo_directory = "C:\\Users"', "not valid TOML.*line 2.*single quotes"),
        ("epochs = 3\n[model]\ntype = 'wan'", "neither musubi-tuner's"),
        ("[[datasets]]\nvideo_directory = 'gone'", "number 1: its video_directory: there is no gone"),
        ("[[datasets]]\nnum_repeats = 2", "does not name one folder"),
        ("[[datasets]]\nvideo_directory = 'mixed'\ntarget_frames = 5", "its target_frames is 5. Write a list"),
        ("[[datasets]]\nvideo_directory = 'mixed'\nresolution = [1, 2, 3]", r"Write \[width, height\]"),
        ("resolutions = [32]\n[[directory]]\npath = 'mixed'\nnum_repeats = 0.5", "its num_repeats has 0.5"),
    ],
)
def test_a_bad_dataset_toml_names_the_cause(root, content, message):
    with pytest.raises(UserError, match=f"dataset.toml: .*{message}"):
        epoch(root, save(root / "dataset.toml", content), steps=1)


VALUES = st.sampled_from(["0", "5", "-1", "1.5", "nan", "true", "'mixed'", "''", "[]", "[5, 9]", "[[16, 16, 5]]", "{}"])
KEYS = "resolution resolutions size_buckets frame_buckets target_frames frame_extraction num_repeats mask_path general"


@settings(max_examples=200)
@given(
    st.sampled_from(["[[datasets]]\nvideo_directory = '.'", "resolutions = [32]\n[[directory]]\npath = '.'", ""]),
    st.dictionaries(st.sampled_from(KEYS.split()), VALUES, max_size=2),
)
def test_any_dataset_toml_gives_sizes_that_the_model_takes_or_a_message(tmp_path_factory, start, keys):
    content = "\n".join([start, *(f"{key} = {value}" for key, value in keys.items())])
    path, spec = save(tmp_path_factory.getbasetemp() / "any.toml", content), Encoder().spec
    try:
        sources = read_dataset_toml(Source(str(path)), spec)
    except UserError as error:
        assert str(error).startswith(f"{path}: ")
    else:
        data.DataConfig(data=tuple(sources)).check(spec)
        assert sources
