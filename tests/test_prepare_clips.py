"""prepare_clips.py on a small film whose every frame says which shot it is from."""

import importlib.util
import json
import shutil
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recipes import prepare_clips
from reeltune.common.data.media import video
from reeltune.common.data.rows import File
from reeltune.common.errors import UserError
from reeltune.tools.footage import captions, shots
from reeltune.tools.footage.cutter import Cutter
from tests.film import COLOURS, FPS, HEIGHT, WIDTH, shot, write


def decode(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def shots_in(frames):
    """Which shot each frame is from, by the hue of its centre."""
    centres = frames[:, frames.shape[1] // 2, frames.shape[2] // 2].astype(float)
    return set((centres @ (COLOURS / np.linalg.norm(COLOURS, axis=1, keepdims=True)).T).argmax(1).tolist())


@pytest.fixture(scope="module")
def footage(tmp_path_factory):
    black, fade = np.zeros((12, HEIGHT, WIDTH, 3), np.uint8), np.minimum(1, np.arange(1, 37) / 12)[:, None, None, None]
    parts = [
        black,
        (shot(0, 36) * fade).astype(np.uint8),  # 1 to 4 s, fading in for 1 s
        shot(1, 24, height=48),  # 4 to 6 s, letterboxed
        shot(2, 60, width=96),  # 6 to 11 s, pillarboxed
        shot(3, 6),  # too short
        shot(4, 1).repeat(30, 0),  # frozen
        shot(1, 24, height=48),  # again
    ]
    return write(tmp_path_factory.mktemp("footage") / "My film.v2.MP4", np.concatenate(parts), click_at=5.0).parent


def prepare(footage, output, **flags):
    prepare_clips.main(prepare_clips.Config(footage, output, **{"captioner": "none", "seconds": 2.0} | flags))
    return sorted(output.glob("*.mp4"))


def test_clips_hold_one_shot_without_bars_and_with_their_sound(footage, tmp_path, capsys):
    before = {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in footage.iterdir()}
    clips = prepare(footage, tmp_path)
    frames = list(map(decode, clips))
    assert list(map(shots_in, frames)) == [{0}, {1}, {2}, {2}]
    assert [len(clip) for clip in frames[1:]] == [24, 24, 36] and 22 <= len(frames[0]) <= 26
    assert all(clip.max(-1).min() > 60 for clip in frames)  # no bar, no black and no fade
    assert frames[0].shape[1:3] == (HEIGHT, WIDTH) and frames[1].shape[1] >= 44 and frames[2].shape[2] >= 92
    assert np.abs(frames[1].astype(int) - shot(1, 24, height=48)[:, 14:58]).mean() < 3
    with av.open(clips[1]) as file:
        sound = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
    assert np.abs(sound).argmax() / 48_000 == pytest.approx(1.0, abs=0.01)
    said = capsys.readouterr().out
    for line in ("2.5 s as frozen", "2.0 s as a duplicate", "as black", "as a fade", "as too short", "4 captions are"):
        assert line in said
    assert {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in footage.iterdir()} == before


@settings(max_examples=6)
@given(st.lists(st.integers(3, 30), min_size=2, max_size=6), st.sampled_from(["yuv420p", "yuv444p10le"]))
def test_every_frame_lands_in_a_clip_of_its_own_shot_or_is_too_short(tmp_path_factory, lengths, pix_fmt):
    folder, lengths = tmp_path_factory.mktemp("cuts"), [*lengths[:-1], 14]
    write(folder / "in/a.mkv", np.concatenate([shot(i, n) for i, n in enumerate(lengths)]), pix_fmt=pix_fmt)
    frames = list(map(decode, prepare(folder / "in", folder / "out")))
    assert [(shots_in(clip), len(clip)) for clip in frames] == [({i}, n) for i, n in enumerate(lengths) if n >= FPS]


def encode(path, frames, codec="libx264", times=None, rotation=0, options=None, **settings):
    """A film with any codec settings. `times` are in frames."""
    path.parent.mkdir()
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate=FPS, options={"crf": "10"} | (options or {}))
        (stream.height, stream.width), stream.pix_fmt = frames.shape[1:3], settings.pop("pix_fmt", "yuv420p")
        for name, value in settings.items():
            setattr(stream.codec_context, name, value)
        if rotation:
            stream.set_display_rotation(rotation)
        for time, pixels in zip(times or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format="rgb24")
            frame.pts, frame.time_base = time, Fraction(1, FPS)
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


KINDS = {
    "rotated 90": ("mp4", {"rotation": 90}),
    "rotated 180": ("mp4", {"rotation": 180}),
    "rotated 270": ("mp4", {"rotation": 270}),
    "HDR": ("mp4", {"pix_fmt": "yuv420p10le", "color_trc": 18, "color_primaries": 9, "colorspace": 9, "rotation": 90}),
    "10-bit 4:2:2": ("mov", {"pix_fmt": "yuv422p10le", "colorspace": 1}),
    "full range": ("mp4", {"pix_fmt": "yuvj420p", "color_range": 2}),
    "interlaced": ("ts", {"options": {"x264-params": "tff=1"}}),
    "anamorphic": ("mp4", {"sample_aspect_ratio": Fraction(4, 3)}),
    "variable rate": ("mp4", {"times": [index + index // 3 for index in range(18)]}),
    "repeated times": ("mkv", {"codec": "ffv1", "times": [*range(9), *range(8, 17)]}),
    "odd size": ("webm", {"codec": "libvpx-vp9"}),
    "RGB": ("mov", {"codec": "png", "pix_fmt": "rgb24"}),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_clip_shows_what_a_player_shows_of_any_kind_of_film(tmp_path, kind, capsys):
    suffix, settings = KINDS[kind]
    frames = shot(0, 18, height=48)[:, kind == "odd size" :, kind == "odd size" :]
    if kind == "HDR":  # a pink: the red lies far outside BT.709, where 4:2:0 alone costs several levels
        frames = frames // 2 + frames[..., :1] // 2
    if kind == "repeated times":  # encoders refuse them, so the packets are stamped afterwards
        whole = encode(tmp_path / "whole/a.mkv", frames, **settings | {"times": None})
        (tmp_path / "in").mkdir()
        with av.open(whole) as old, av.open(tmp_path / "in/a.mkv", "w") as new:
            stream = new.add_stream_from_template(old.streams.video[0])
            for time, packet in zip(settings["times"], old.demux(), strict=False):
                packet.stream, packet.pts, packet.dts = stream, *[round(time * 1000 / FPS)] * 2
                new.mux(packet)
    else:
        encode(tmp_path / f"in/a.{suffix}", frames, **settings)
    (clip,), film = prepare(tmp_path / "in", tmp_path / "out"), File(str(tmp_path / f"in/a.{suffix}"))
    info, own = video.probe(film, FPS), video.probe(File(str(clip)), FPS)
    top, left, height, width = json.loads((tmp_path / "out/prepare_clips.log").read_text().splitlines()[1])[
        "stretches"
    ][0]["crop"]
    assert own.seconds == pytest.approx(info.seconds, abs=0.5 / FPS) and not own.remarks
    assert info.remarks in capsys.readouterr().out and bool(info.remarks) == (kind in ("HDR", "interlaced"))
    shown = video.read(film, info, (16, info.height, info.width), FPS)[:, top : top + height, left : left + width]
    error = np.abs(video.read(File(str(clip)), own, (16, height, width), FPS).astype(int) - shown).mean((1, 2, 3))
    assert np.sort(error)[-2] < 2.5 and shown.max(-1).min() > 30
    assert 0.57 < height * width / (info.height * info.width) < 0.67


def test_a_dark_scene_loses_its_bars_too(tmp_path):
    frames = shot(0, 14, height=48)
    frames[:, :30] //= 10  # a night sky
    (clip,) = prepare(write(tmp_path / "in/a.mp4", frames), tmp_path / "out")
    assert 44 <= decode(clip).shape[1] <= 48


def test_what_the_decoder_paints_over_is_dropped(tmp_path, capsys):
    film = encode(tmp_path / "in/a.mp4", shot(0, 48), options={"g": "16", "bf": "0", "crf": "1"})
    with av.open(film) as file:
        position, size = [(packet.pos, packet.size) for packet in file.demux()][16]
    with film.open("rb+") as file:
        file.seek(position + size // 2)
        file.write(b"\xff" * (size // 4))
    assert [len(decode(clip)) for clip in prepare(film, tmp_path / "out")] == [16, 16]
    assert "1.3 s as damaged" in capsys.readouterr().out


def test_a_montage_of_two_frame_shots_is_no_clip(tmp_path):
    montage = [shot(index % 2, 2) // (1 + index % 2) for index in range(8)]
    write(tmp_path / "in/a.mp4", np.concatenate([*montage, shot(2, 14)]))
    assert [(shots_in(clip), len(clip)) for clip in map(decode, prepare(tmp_path / "in", tmp_path / "out"))] == [
        ({2}, 14)
    ]


@pytest.mark.parametrize("written", [1, 3])
def test_an_interrupted_run_goes_on_to_the_same_clips(footage, tmp_path, monkeypatch, written):
    whole, real, calls = prepare(footage, tmp_path / "whole"), Cutter.write, []

    def interrupted(self, path, stretch):
        calls.append(path)
        if len(calls) == written + 1:
            raise KeyboardInterrupt
        real(self, path, stretch)

    monkeypatch.setattr(Cutter, "write", interrupted)
    with pytest.raises(KeyboardInterrupt):
        prepare(footage, tmp_path / "parts")
    with (tmp_path / "parts/prepare_clips.log").open("a") as log:
        log.write('{"film": "half a li')
    parts = prepare(footage, tmp_path / "parts")
    assert [path.name for path in parts] == [path.name for path in whole] and len(calls) == len(whole) + 1
    assert all(np.abs(decode(a).astype(int) - decode(b)).mean() < 0.5 for a, b in zip(parts, whole, strict=True))


def test_edited_captions_and_deleted_clips_stay_as_they_are(footage, tmp_path, monkeypatch, capsys):
    deleted, edited, *others = prepare(footage, tmp_path)
    deleted.unlink()
    edited.with_suffix(".txt").write_text("my own words")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)
    monkeypatch.setattr(captions, "open_processor", lambda name: name)
    monkeypatch.setattr(captions, "Captioner", lambda *flags: lambda clip: f"about {clip.name}")
    assert prepare(footage, tmp_path, captioner="a/model") == [edited, *others]
    assert edited.with_suffix(".txt").read_text() == "my own words"
    assert [clip.with_suffix(".txt").read_text() for clip in others] == [f"about {clip.name}" for clip in others]
    assert "2 captions are model-written, by a/model" in capsys.readouterr().out
    assert json.loads((tmp_path / "prepare_clips.log").read_text().splitlines()[-1])["caption_written_by"] == "a/model"


def test_a_damaged_film_and_a_copy_are_named_and_the_rest_is_cut(tmp_path, capsys):
    film = write(tmp_path / "in/a.mp4", shot(0, 14))
    film.with_suffix(".txt").write_text("a red pan")
    shutil.copy(film, tmp_path / "in/b.mov")
    (tmp_path / "in/0.mp4").write_bytes(b"not a film")
    (clip,) = prepare(tmp_path / "in", tmp_path / "out")
    said = capsys.readouterr()
    assert "0.mp4: it is damaged" in said.err and "b.mov is left out: it is a copy" in said.out
    assert clip.with_suffix(".txt").read_text() == "a red pan"


def test_two_takes_from_a_fixed_camera_are_no_duplicates():
    generator = np.random.default_rng(0)
    room, first, second, noise = generator.integers(80, 170, 256), *generator.integers(-4, 5, (3, 4, 256))
    seen = shots.Duplicates([("first", (room + first).astype(np.uint8).tobytes())])
    assert seen.find((room + second).astype(np.uint8).tobytes()) is None
    assert seen.find((room + first + noise // 3).astype(np.uint8).tobytes()) == "first"


def test_mistakes_are_named_before_anything_is_written(footage, tmp_path, monkeypatch):
    with pytest.raises(UserError, match="apart from --input"):
        prepare(footage, footage / "clips")
    with pytest.raises(UserError, match="has no video"):
        prepare(tmp_path, tmp_path.parent / "elsewhere")
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UserError, match=r"scenedetect not installed.*\[footage\]"):
        prepare(footage, tmp_path / "clips")
    assert not list(tmp_path.iterdir()) and len(list(footage.iterdir())) == 1


def test_other_lengths_are_refused_in_a_folder_that_has_clips(tmp_path):
    prepare(write(tmp_path / "in/a.mp4", shot(0, 14)), tmp_path / "out")
    with pytest.raises(UserError, match="was cut with --seconds 2"):
        prepare(tmp_path / "in", tmp_path / "out", seconds=3.0)


@pytest.mark.exhaustive
def test_the_default_captioners_architecture_gets_the_frames_and_their_times(tmp_path, monkeypatch):
    """Qwen3-VL's own processor and model classes, with a few random weights."""
    pytest.importorskip("torchvision"), pytest.importorskip("num2words")
    import tokenizers
    import transformers as tf

    letters = {char: index for index, char in enumerate(sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = tf.Qwen2Tokenizer(vocab=letters, merges=[])
    marks = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    tokenizer.add_tokens([f"<|{mark}|>" for mark in marks.values()], special_tokens=True)
    template = "<|vision_start|><|video_pad|><|vision_end|>{{ messages[0].content[1].text }}"
    parts = tf.Qwen2VLImageProcessor(patch_size=16), tokenizer, tf.Qwen3VLVideoProcessor()
    tf.Qwen3VLProcessor(*parts, chat_template=template).save_pretrained(tmp_path / "model")
    small = {"hidden_size": 16, "intermediate_size": 16}
    text = {"num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 128}
    vision = {"depth": 1, "num_heads": 1, "out_hidden_size": 16, "deepstack_visual_indexes": [0]}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{mark}|>") for name, mark in marks.items()}
    text["vocab_size"] = len(tokenizer)
    model = tf.Qwen3VLForConditionalGeneration
    model(tf.Qwen3VLConfig(text_config=small | text, vision_config=small | vision, **ids)).save_pretrained(
        tmp_path / "model"
    )
    calls, generate = [], model.generate
    monkeypatch.setattr(model, "generate", lambda self, **inputs: calls.append(inputs) or generate(self, **inputs))
    monkeypatch.setattr(captions, "_MAX_TOKENS", 8)
    film = write(tmp_path / "in/a.mp4", shot(0, 36))
    (clip,) = prepare(film, tmp_path / "out", captioner=str(tmp_path / "model"), instruction="Say.")
    asked = tokenizer.decode(calls[0]["input_ids"][0], skip_special_tokens=True)
    assert asked == "<0.2 seconds><1.0 seconds><1.9 seconds><2.7 seconds>Say."
    pairs, height, width = calls[0]["video_grid_thw"][0].tolist()
    assert pairs == 4 and width > 1.5 * height and clip.with_suffix(".txt").read_text()


@pytest.mark.exhaustive
def test_a_real_captioner_sees_each_clips_own_colour(footage, tmp_path, monkeypatch):
    """Downloads 1 GB."""
    pytest.importorskip("torchvision"), pytest.importorskip("num2words")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
    monkeypatch.setattr(captions, "_FRAMES", 2)
    flags = {"captioner": "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "instruction": "What colour is it? One word."}
    texts = [clip.with_suffix(".txt").read_text().lower() for clip in prepare(footage, tmp_path, seconds=6.0, **flags)]
    assert all(colour in text for colour, text in zip(("red", "green", "blue"), texts, strict=True))
