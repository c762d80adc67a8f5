"""Awkward files decode to what a player shows, at a cost that grows no faster than they do."""

import io
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import GifImagePlugin, Image, PngImagePlugin

from reeltune.common.data.media import containers, hashing, pictures, probe, video, writer
from reeltune.common.data.rows import File, Unusable
from reeltune.common.errors import UserError
from tests.data.helpers import Encoder, grey, prepare, report, write
from tests.data.test_video import HEIGHT, WIDTH, X264, decode, error, scene

FINE = {"qmin": "1", "qmax": "1", "sc_threshold": "1000000000"}


def numbers(frames):
    """Which frames of `grey(20, step=4)` these are."""
    return np.rint((frames[:, 8, 8, 0] - 20.0) / 4).astype(int).tolist()


def joined(path, *parts):
    path.write_bytes(b"".join(part.read_bytes() for part in parts))
    return path


@given(
    st.sampled_from(["mpeg4", "mpeg2video", "libx264"]), st.integers(0, 3), st.sampled_from([5, 12]), st.integers(0, 36)
)
def test_a_seek_in_an_avi_with_b_frames_lands_on_its_frame(tmp_path_factory, codec, b_frames, gop, start):
    options = {"crf": "5", "x264-params": "open-gop=1:b-adapt=0:scenecut=0"} if codec == "libx264" else FINE
    options = options | {"bf": str(b_frames), "g": str(gop)}
    path = write(tmp_path_factory.mktemp("v") / "a.avi", grey(20, 45, step=4), 16, codec, "yuv420p", options=options)
    assert numbers(decode(path, (9, 32, 32), start)) == list(range(start, start + 9))


def test_an_avi_holds_the_frame_before_dropped_ones(tmp_path):
    with av.open(str(path := tmp_path / "a.avi"), "w") as container:
        stream = container.add_stream("ffv1", rate=16, width=32, height=32, pix_fmt="bgr0")
        for number in (0, 1, 2, 6, 7, 8):
            frame = av.VideoFrame.from_ndarray(grey(20, step=4)[number].copy())
            frame.pts = number
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert numbers(decode(path, (9, 32, 32))) == [0, 1, 2, 2, 2, 2, 6, 7, 8]


@pytest.mark.parametrize("second_starts", [0, 3_600_000])
@pytest.mark.parametrize("b_frames", [0, 2])
def test_recordings_joined_end_to_end_are_used_whole(tmp_path, monkeypatch, second_starts, b_frames):
    monkeypatch.setattr(video, "_SEEK_POINT_EVERY", 0.3)
    options = {"crf": "5", "g": "6", "bf": str(b_frames)}
    parts = [
        write(
            tmp_path / f"{n}.ts",
            grey(20 + 72 * n, 18, step=4),
            times=[at + round(62.5 * k) for k in range(18)],
            options=options,
        )
        for n, at in enumerate((0, second_starts))
    ]
    path = joined(tmp_path / "a.ts", *parts)
    info = video.probe(File(str(path)), 16)
    assert (info.frames_at(16), info.stored_frames, "restart" in info.remarks) == (36, 36, True)
    for start in (0, 9, 14, 18, 27):
        assert numbers(decode(path, (9, 32, 32), start)) == list(range(start, start + 9))
    assert [round(frame.time * 16) for frame in video.timed_frames(File(str(path)), info)] == list(range(36))


@pytest.mark.parametrize(
    ("ending", "codec"),
    [("flv", "libx264"), ("flv", "flv"), ("wmv", "wmv2"), ("mxf", "mpeg2video"), ("mp4", "libx264")],
)
def test_no_part_of_a_joined_file_is_lost_in_silence(tmp_path, ending, codec):
    parts = [write(tmp_path / f"data/{n}.{ending}", grey(100 * n), 25, codec, "yuv420p", options={}) for n in (0, 1)]
    joined(tmp_path / f"data/both.{ending}", *parts)
    prepare(tmp_path, tmp_path / "data", trigger="x", dry_run=True)
    first, second, both = report(tmp_path).values()
    assert first["samples"] == second["samples"] == 1 and "only the first is" not in first["reason"]
    if ending == "mp4":
        assert both["samples"] == 1 and "only the first is used" in both["reason"]
    else:
        assert both["status"] == "rejected" and "several files joined" in both["reason"]


def test_a_joined_file_that_an_older_probe_passed_is_checked_again(tmp_path, monkeypatch):
    parts = [write(tmp_path / f"data/{n}.flv", grey(100 * n), 25, "flv", "yuv420p", options={}) for n in (0, 1)]
    joined(tmp_path / "data/both.flv", *parts)
    with monkeypatch.context() as older:
        older.setattr(probe, "VERSION", 0)
        older.setattr(containers, "has_second_file", lambda *args: False)
        prepare(tmp_path, tmp_path / "data", trigger="x")
    assert report(tmp_path)["both.flv"]["samples"] == 1
    prepare(tmp_path, tmp_path / "data", encoder := Encoder(), trigger="x")
    assert report(tmp_path)["both.flv"]["status"] == "rejected" and encoder.loads == []


def disc(height, width, squeeze=1):
    y, x = np.ogrid[:height, :width]
    inside = (y - height / 2 + 0.5) ** 2 + ((x - width / 2 + 0.5) * squeeze) ** 2 < 12**2
    return np.broadcast_to((inside * np.uint8(255))[None, :, :, None], (5, height, width, 3))


@pytest.mark.parametrize(("size", "squeeze"), [((80, 48), 1), ((48, 80), 2)], ids=["upright", "wide pixels"])
def test_a_disc_stays_round_when_the_stream_changes_shape(tmp_path, size, squeeze):
    def aspect(stream):
        stream.codec_context.sample_aspect_ratio = Fraction(squeeze)

    first = write(tmp_path / "1.ts", disc(48, 80), options=X264)
    second = write(tmp_path / "2.ts", disc(*size, squeeze), options=X264, setup=aspect)
    path = joined(tmp_path / "a.ts", first, second)
    for frame in decode(path, (10, 48, 80))[..., 0] > 128:
        assert abs(frame.any(0).sum() - frame.any(1).sum()) <= 2
    assert "change shape" in video.probe(File(str(path)), 16).remarks


def test_a_folders_frames_keep_their_own_shapes(tmp_path):
    for number, size in enumerate([(48, 80), (80, 48)]):
        Image.fromarray(disc(*size)[0].copy()).save(tmp_path / f"{number}.png")
    for frame in decode(tmp_path, (2, 48, 48))[..., 0] > 128:
        assert frame.any(0).sum() == frame.any(1).sum() == 24


@pytest.mark.parametrize(
    ("name", "codec", "pix_fmt"),
    [("a.mov", "qtrle", "argb"), ("a.mov", "prores_ks", "yuva444p10le"), ("a.webm", "libvpx-vp9", "yuva420p")],
)
def test_transparent_video_is_on_white_as_its_png_is(tmp_path, name, codec, pix_fmt):
    pixels = np.full((32, 48, 4), (200, 40, 40, 0), np.uint8)
    pixels[:, 16:32, 3], pixels[:, 32:, 3] = 128, 255
    Image.fromarray(pixels).save(tmp_path / "a.png")
    frames = [av.VideoFrame.from_ndarray(pixels, format="rgba") for _ in range(5)]
    write(tmp_path / name, frames, codec=codec, pix_fmt=pix_fmt, options={})
    twin = decode(tmp_path / "a.png", (1, 32, 48))[0, 16, 8::16].astype(int)
    assert twin.tolist() == [[255, 255, 255], [227, 147, 147], [200, 40, 40]]
    assert np.abs(decode(tmp_path / name, (3, 32, 48), 2)[:, 16, 8::16] - twin).max() <= 4


@pytest.mark.parametrize(("flagged", "expected"), [(None, 48), (1, 48), (0, 16)])
def test_the_default_track_is_read_or_else_the_largest(tmp_path, flagged, expected):
    with av.open(str(path := tmp_path / "a.mkv"), "w") as container:
        streams = [container.add_stream("ffv1", rate=16, width=n, height=n, pix_fmt="bgr0") for n in (16, 48)]
        if flagged is not None:
            streams[flagged].disposition = av.stream.Disposition.default
        for stream in streams:
            for frame in grey(stream.width, 9, stream.height, stream.width):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy())))
            container.mux(stream.encode())
    assert decode(path, (1, 16, 16))[0, 0, 0, 0] == expected
    assert "of its 2 video tracks" in video.probe(File(str(path)), 16).remarks


def test_floating_point_grey_is_scaled_and_samples_with_no_known_white_are_refused(tmp_path):
    Image.fromarray(np.full((16, 16), 100 / 255, np.float32)).save(tmp_path / "a.tif")
    assert (decode(tmp_path / "a.tif", (1, 16, 16)) == 100).all()
    for dtype, cause in [(np.float32, "outside 0 to 1"), (np.int32, "32-bit integers")]:
        Image.fromarray(np.full((16, 16), 100, dtype)).save(tmp_path / "a.tif")
        with pytest.raises(Unusable, match=cause):
            video.probe(File(str(tmp_path / "a.tif")), 16)


@pytest.mark.parametrize("ending", ["png", "avif"])
def test_an_hdr_picture_is_tone_mapped(tmp_path, ending):
    """Grey of 100 and 180 on a screen whose white is 203 nits, stored on the PQ curve."""
    y = (203 * (np.array([100, 180]) / 255) ** 2.4 / 1e4) ** (2610 / 16384)
    signal = ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)
    image = Image.fromarray(np.rint(255 * signal).astype(np.uint8).repeat(16)[None].repeat(16, 0)).convert("RGB")
    if ending == "png":
        (tags := PngImagePlugin.PngInfo()).add(b"cICP", bytes([9, 16, 0, 1]))
        image.save(path := tmp_path / "a.png", pnginfo=tags)
    else:
        image.save(buffer := io.BytesIO(), "AVIF", quality=100)
        assert b"nclx\0\x01\0\x0d" in buffer.getvalue()
        (path := tmp_path / "a.avif").write_bytes(buffer.getvalue().replace(b"nclx\0\x01\0\x0d", b"nclx\0\x09\0\x10"))
    assert np.abs(decode(path, (1, 16, 32))[0, 8, [8, 24]].astype(int) - [[100], [180]]).max() <= 3
    assert "HDR" in video.probe(File(str(path)), 16).remarks


def test_latents_that_a_release_made_from_wrong_pixels_are_not_reused(tmp_path, monkeypatch):
    write(tmp_path / "data/b.avi", grey(20), 16, "mpeg4", "yuv420p", options={"bf": "2"})
    write(tmp_path / "data/plain.avi", grey(20), 16, "mpeg4", "yuv420p", options={"bf": "0"})
    with monkeypatch.context() as patch:
        patch.setattr("reeltune.common.data.store._content_id", lambda file: file.digest)  # the released key
        prepare(tmp_path, tmp_path / "data", trigger="x")
    prepare(tmp_path, tmp_path / "data", encoder := Encoder(), trigger="x")
    assert len(encoder.clips) == 1


@pytest.mark.parametrize("kind", ["gif", "folder"])
def test_each_window_of_an_animation_costs_the_same(tmp_path, monkeypatch, kind):
    (tmp_path / "data/a").mkdir(parents=True)
    first, *rest = images = [Image.fromarray(frame[..., 0]) for frame in grey(0, 180, step=1)]
    if kind == "gif":
        first.save(tmp_path / "data/a.gif", save_all=True, append_images=rest, duration=100)
    for number, image in enumerate(images if kind == "folder" else ()):
        image.save(tmp_path / f"data/a/{number}.png")
    (tmp_path / "data/metadata.csv").write_text(f"video,caption\n{'a.gif' if kind == 'gif' else 'a'},a\n")
    flags = {"buckets": True, "frames": 5}
    prepare(tmp_path, tmp_path / "data", Encoder(fps=10), dry_run=True, **flags)

    calls = []
    for owner, name in [
        (GifImagePlugin.GifImageFile, "load_end"),
        (pictures, "_first_frame"),
        (hashing, "file_stamp"),
    ]:
        original = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *args, original=original: calls.append(1) or original(*args))
    monkeypatch.setattr("reeltune.common.data.store.thread_count", lambda: 1)
    prepare(tmp_path, tmp_path / "data", encoder := Encoder(fps=10), **flags)
    assert [level for clip in encoder.clips for level in clip["video"][:, 0, 0, 0].tolist()] == list(range(180))
    assert 180 <= len(calls) <= 3 * 180


@pytest.mark.parametrize(("ending", "mode"), [("jpg", "RGB"), ("png", "P"), ("png", "RGBA"), ("tif", "RGB")])
def test_a_large_photo_is_shrunk_as_it_is_decoded_and_looks_the_same(tmp_path, monkeypatch, ending, mode):
    monkeypatch.setattr(pictures, "_LARGE", 10_000)
    (exif := Image.Exif())[274] = 6
    image = Image.fromarray(np.rot90(scene(13 * HEIGHT, 13 * WIDTH, [40])[0]))
    (image.quantize() if mode == "P" else image.convert(mode)).save(path := tmp_path / f"a.{ending}", exif=exif)
    [(_, _, picture)] = pictures.timed_frames(File(str(path)), 16, min_size=(HEIGHT, WIDTH))
    assert (picture.displayed, picture.image.height) == ((13 * HEIGHT, 13 * WIDTH), 208 if ending == "jpg" else 139)
    assert error(decode(path, (1, HEIGHT, WIDTH))) <= 3


def test_empty_and_torn_latent_files_are_rejected_by_name(tmp_path):
    write(tmp_path / "data/good.mp4", grey(50))
    for name, content in {
        "a.pt": b"",
        "b.npy": b"",
        "c.pt": b"\x80\x02",
        "d.pt": b"\x80\x02s.",
        "e.pt": b"h\x05",
    }.items():
        (tmp_path / "data" / name).write_bytes(content)
        (tmp_path / "data" / name).with_suffix(".txt").write_text("a")
    assert len(prepare(tmp_path, tmp_path / "data", trigger="x")) == 1
    reasons = [entry["reason"] for entry in report(tmp_path).values() if entry["status"] == "rejected"]
    assert [reason.partition(" (")[0] for reason in reasons] == 2 * ["it is empty"] + 3 * [
        "it cannot be read as latents"
    ]


def test_samples_too_wide_for_an_mp4_are_refused_before_anything_loads(tmp_path):
    writer.write_video(tmp_path / "widest.mp4", np.zeros((1, 16, writer.MAX_SIDE, 3), np.uint8), 16)
    with pytest.raises(av.FFmpegError):
        write(tmp_path / "wider.mp4", np.zeros((1, 16, writer.MAX_SIDE + 16, 3), np.uint8), 16, "libx264", "yuv420p")
    write(tmp_path / "data/a.mp4", grey(50))
    with pytest.raises(UserError, match="16400 wide cannot be saved"):
        prepare(tmp_path, tmp_path / "data", encoder := Encoder(), trigger="x", width=16400)
    assert encoder.loads == []


def test_a_thumbnail_that_the_muxer_made_the_default_track_is_not_the_clip(tmp_path):
    with av.open(str(path := tmp_path / "a.mp4"), "w") as container:
        streams = [container.add_stream("libx264rgb", rate=16, width=n, height=n, pix_fmt="rgb24") for n in (64, 32)]
        for stream, count in zip(streams, (1, 9), strict=True):
            for frame in grey(100, count, stream.height, stream.width):
                container.mux(stream.encode(av.VideoFrame.from_ndarray(frame.copy())))
            container.mux(stream.encode())
    assert video.probe(File(str(path)), 16)[:3] == (32, 32, 9)


@pytest.mark.parametrize("large", [False, True])
@pytest.mark.parametrize(
    ("name", "options", "wanted"),
    [
        ("a.png", {"transparency": 0}, [255, 100]),
        ("a.tif", {"tiffinfo": {262: 0}}, [255, 155]),  # zero is white
        ("a.tif", {"big_tiff": True}, [0, 100]),
    ],
)
def test_16_bit_grey_is_shown_as_its_tags_say(tmp_path, monkeypatch, name, options, wanted, large):
    if large:
        monkeypatch.setattr(pictures, "_LARGE", 0)
    Image.fromarray(np.array([[0, 100 * 257]] * 128, np.uint16).repeat(64, 1)).save(tmp_path / name, **options)
    assert decode(tmp_path / name, (1, 16, 16))[0, 8, [2, 13], 0].tolist() == wanted
