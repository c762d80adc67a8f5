"""Sound in the data path: a flash and a click at the same instant must stay together."""

import json
from contextlib import contextmanager
from dataclasses import replace
from fractions import Fraction

import av
import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from PIL import Image

from reeltune.common import data
from reeltune.common.data.media import audio, video
from reeltune.common.data.rows import File
from reeltune.common.distributed.world import World
from reeltune.common.models import wan
from reeltune.common.models.sound import VideoWithSound

FPS, FRAMES, RATE, SECONDS = 16, 17, 16000, 4.3
EVENTS = (0.5, 1.7, 2.6, 3.9)  # seconds after the first frame: one in each window


class Identity:
    """An encoder whose latents are each frame's brightness, and whose audio latents are the waveform."""

    text_identity = video_identity = "identity"
    required_media = optional_media = ()

    def __init__(self, folder):
        self.spec = replace(wan.read_spec(str(folder)), fps=FPS, audio_rate=RATE)

    @contextmanager
    def text(self, device):
        yield lambda captions: [{"text": torch.zeros(1, 1)} for _ in captions]

    @contextmanager
    def video(self, device):
        def encode(media):
            light = media["video"].float().mean((1, 2, 3)).view(1, -1, 1, 1)
            return {"latents": light} | ({"audio": media["audio"]} if "audio" in media else {})

        yield encode


@pytest.fixture
def prepare(tiny_wan, tmp_path):
    def prepare(source=tmp_path / "clips"):
        """Each window's brightness and sound by its name, and the report's entries by file name."""
        size = {"height": 32, "width": 32, "frames": FRAMES, "buckets": True, "sample_every": 0}
        cfg = data.DataConfig(data=(str(source),), cache=tmp_path / "cache", output=tmp_path / "run", **size)
        clips = data.prepare(cfg, Identity(tiny_wan), World.single(torch.device("cpu")))
        batches = [batch for step in range(1, len(clips) + 1) for batch in clips.at(step)]
        report = json.loads((tmp_path / "run" / "data_report.json").read_text())["files"]
        windows = {batch.names[0].rpartition("/")[2]: batch for batch in batches}
        return windows, {entry["file"].rpartition("/")[2]: entry for entry in report}

    (tmp_path / "clips").mkdir()
    return prepare


def add_clicks(file, codec, rate, layout, begin=0.0, origin=0.0, gap=(0, 0), loudness=0.5):
    """Add a track that starts `begin` seconds after the first frame, whose timestamp is `origin`. Returns packets."""
    stream = file.add_stream(codec, rate=rate, layout=layout)
    time = begin + np.arange(round((SECONDS - begin) * rate)) / rate
    click = sum((time >= event) & (time < event + 0.02) for event in EVENTS) * np.sin(2 * np.pi * 1000 * time)
    wave = np.zeros((stream.layout.nb_channels, len(time)), np.float32)
    wave[2 if layout == "5.1" else 0] = loudness * click  # surround sound has it in the centre

    def packets():
        for first in range(0, len(time), 1024):
            frame = av.AudioFrame.from_ndarray(wave[:, first : first + 1024].copy(), format="fltp", layout=layout)
            frame.rate, frame.time_base, frame.pts = rate, Fraction(1, rate), round((origin + begin) * rate) + first
            if not gap[0] <= time[first] < gap[1]:
                yield from stream.encode(frame)
        yield from stream.encode()

    return packets()


def write_clip(path, times=None, origin=0.0, **sound):
    """Flashes of 0.1 s at EVENTS. Frames before time 0 are hidden by an edit list, as after a lossless cut."""
    with av.open(path, "w") as file:
        stream = file.add_stream("libx264", rate=30, width=32, height=32, pix_fmt="yuv420p")
        stream.codec_context.time_base = Fraction(1, 3000)
        clicks = add_clicks(file, origin=origin, **sound) if sound else ()
        for time in np.arange(round(SECONDS * 30)) / 30 if times is None else times:
            lit = any(event - 1e-6 <= time < event + 0.099 for event in EVENTS)
            frame = av.VideoFrame.from_ndarray(np.full((32, 32, 3), 255 * lit, np.uint8), format="rgb24")
            frame.pts, frame.time_base = round((origin + time) * 3000), Fraction(1, 3000)
            file.mux(stream.encode(frame))
        file.mux([*stream.encode(), *clicks])
    path.with_suffix(".txt").write_text("a flash")


def assert_in_sync(windows):
    assert len(windows) == len(EVENTS)
    for name, batch in windows.items():
        start = int(name.partition("from frame ")[2] or 0)
        assert batch.audio.shape == (1, 2, FRAMES * RATE // FPS)
        flash = int((batch.latents.flatten() > 128).nonzero()[0]) / FPS
        click = int((batch.audio[0, 0].abs() > 0.1).nonzero()[0]) / RATE
        assert abs(flash - click) < 1 / FPS
        assert click == pytest.approx(EVENTS[start // FRAMES] - start / FPS, abs=0.003)


AAC = {"codec": "aac", "rate": 48000, "layout": "stereo"}
UNEVEN = sorted(
    {0, 4.2, 4.25, *EVENTS, *np.add(EVENTS, 0.1), *np.random.default_rng(0).integers(0, 84, 30) / 20 + 0.013}
)
CASES = {
    "44.1 kHz mono.mp4": AAC | {"rate": 44100, "layout": "mono"},
    "48 kHz 5.1.mp4": AAC | {"layout": "5.1"},
    "edit list.mp4": AAC | {"times": np.arange(-12, 129) / 30, "begin": -0.4},
    "variable frame rate.mp4": AAC | {"times": UNEVEN},
    "late sound.mov": AAC | {"begin": 0.3},
    "clock from an hour.ts": AAC | {"origin": 3600.0, "begin": -0.2},
    "gap.mkv": AAC | {"codec": "pcm_s16le", "gap": (1.0, 1.4)},
}


@pytest.mark.parametrize("name", CASES)
def test_a_flash_and_a_click_stay_together_in_every_window(prepare, tmp_path, name):
    write_clip(tmp_path / "clips" / name, **CASES[name])
    assert_in_sync(prepare()[0])


@pytest.mark.parametrize("name, codec", [("a.wav", "pcm_s16le"), ("a.flac", "flac"), ("a.audio.mp3", "libmp3lame")])
def test_a_sidecar_replaces_the_clips_own_track(prepare, tmp_path, name, codec):
    write_clip(tmp_path / "clips" / "a.ts", origin=7.0, **AAC, loudness=0)
    with av.open(tmp_path / "clips" / name, "w") as file:
        file.mux(list(add_clicks(file, codec, 44100, "mono")))
    windows, report = prepare()
    assert_in_sync(windows)
    assert list(report) == ["a.ts"]
    sound = windows["a.ts"].audio[0]
    assert torch.equal(sound[0], sound[1]) and sound.max() == pytest.approx(0.5, abs=0.05)


@settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    rate=st.sampled_from([8000, 22050, 44100, 96000]),
    layout=st.sampled_from(["mono", "stereo", "5.1"]),
    begin=st.floats(0, 0.4),
    event=st.sampled_from(EVENTS),
    lead=st.floats(0.01, 0.5),
)
def test_any_window_of_any_track_has_its_click_on_time(tmp_path, rate, layout, begin, event, lead):
    with av.open(tmp_path / "a.mka", "w") as file:
        file.mux(list(add_clicks(file, "flac", rate, layout, begin)))
    sound = audio.read(File(str(tmp_path / "a.mka")), audio.Track(0.0, RATE), event - lead, 0.6)
    assert (np.abs(sound[0]) > 0.1).argmax() / RATE == pytest.approx(lead, abs=0.002)


def test_a_folder_of_frames_takes_a_sound_file(prepare, tmp_path):
    (tmp_path / "clips" / "a").mkdir()
    for number in range(FRAMES):
        Image.new("L", (32, 32), 255 * (number == 8)).save(tmp_path / "clips" / "a" / f"{number}.png")
    with av.open(tmp_path / "clips" / "b.wav", "w") as file:
        file.mux(list(add_clicks(file, "pcm_s16le", 48000, "stereo")))
    (tmp_path / "clips" / "metadata.csv").write_text("video,audio,caption\na,b.wav,a flash\n")
    assert int((prepare()[0]["a"].audio[0, 0].abs() > 0.1).nonzero()[0]) / RATE == pytest.approx(0.5, abs=0.002)
    (tmp_path / "clips" / "metadata.csv").write_text("video,caption\na,a flash\n")
    assert prepare()[0]["a"].audio is None


def test_a_table_names_the_sound_and_a_new_one_is_encoded_again(prepare, tmp_path):
    write_clip(tmp_path / "clips" / "a.mp4")
    (tmp_path / "clips" / "metadata.csv").write_text("video,audio,caption\na.mp4,other.wav,a flash\n")
    for loudness in (0.5, 0.25):
        with av.open(tmp_path / "clips" / "other.wav", "w") as file:
            file.mux(list(add_clicks(file, "pcm_s16le", 48000, "mono", loudness=loudness)))
        assert prepare()[0]["a.mp4"].audio.max() == pytest.approx(loudness, abs=0.02)


def test_the_report_says_which_files_have_no_audio_loss(prepare, tiny_wan, tmp_path):
    folder = tmp_path / "clips"
    write_clip(folder / "heard.mp4", **AAC)
    write_clip(folder / "late.mp4", **AAC, begin=2.0)
    write_clip(folder / "muted.mp4", **AAC, loudness=0)
    write_clip(folder / "trackless.mp4")
    write_clip(folder / "broken.mp4")
    (folder / "broken.wav").write_bytes(b"RIFF not sound")
    Image.new("RGB", (32, 32)).save(folder / "still.png")
    (folder / "still.txt").write_text("a still")
    np.save(folder / "encoded.npy", np.zeros((wan.read_spec(str(tiny_wan)).latent_channels, 1, 4, 4), np.float32))
    (folder / "encoded.txt").write_text("latents")
    windows, report = prepare()
    silent = {"muted.mp4": "track is silent", "trackless.mp4": "has no audio track", "still.png": "is a still"}
    silent["encoded.npy"] = "is precomputed latents"
    for name, reason in silent.items():
        assert "no audio loss" in report[name]["reason"] and reason in report[name]["reason"]
        assert windows[name].audio is None
    assert "no audio loss" not in report["heard.mp4"]["reason"] and "rest is silence" in report["late.mp4"]["reason"]
    assert report["broken.mp4"]["status"] == "rejected" and "its audio" in report["broken.mp4"]["reason"]


def test_a_written_video_plays_its_sound_in_sync(tmp_path):
    sound = torch.zeros(2, 24000)
    sound[1, 12000:12480] = 0.5 * torch.sin(torch.arange(480) * 0.3)
    data.write_video(tmp_path / "a.mp4", VideoWithSound(torch.zeros(16, 32, 32, 3).byte(), sound, 24000), FPS)
    file = File(str(tmp_path / "a.mp4"))
    heard = audio.read(file, audio.Track(video.probe(file, FPS).origin, 24000), 0, 1)
    assert np.abs(heard - sound.numpy()).max() < 0.1
