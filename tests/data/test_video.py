"""One marked scene, stored in many ways, must decode to the same frames.

The YUV planes are computed here from the standards' formulas, so FFmpeg's conversion is not its own oracle.
"""

from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from reeltune.common.data.media import containers, pictures, video, writer
from reeltune.common.data.rows import File, Unusable
from tests.data.helpers import grey, write

COLOURS = np.array([[200, 30, 30], [30, 200, 40], [40, 40, 210], [20, 20, 20], [205, 205, 205], [0, 0, 0]], np.uint8)
FRAMES, HEIGHT, WIDTH = 9, 64, 96
WEIGHTS = {6: (0.299, 0.114), 1: (0.2126, 0.0722), 9: (0.2627, 0.0593)}  # BT.601, BT.709, BT.2020
X264 = {"qp": "0", "preset": "ultrafast"}


def scene(height=HEIGHT, width=WIDTH, levels=None):
    """Six patches, no two alike under any turn or mirror. The last one's grey level is the clock."""
    levels = 40 + 20 * np.arange(FRAMES) if levels is None else np.asarray(levels)
    patch = 3 * (np.arange(height)[:, None] * 2 // height) + np.arange(width) * 3 // width
    frames = np.repeat(COLOURS[patch][None], len(levels), 0)
    frames[:, patch == 5] = levels[:, None, None]
    return frames


def decode(path, size=(FRAMES, HEIGHT, WIDTH), start=0):
    file = File(str(path))
    return video.read(file, video.probe(file, 16), size, 16, start)


def error(frames, expected=None):
    """The largest difference near the patches' centres."""
    expected = scene()[: len(frames)] if expected is None else expected
    inside = np.ix_(range(len(frames)), [12, 16, 20, 44, 48, 52], [12, 16, 20, 44, 48, 52, 76, 80, 84])
    return np.abs(frames[inside].astype(int) - expected[inside]).max()


def yuv(rgb, matrix, full, bits):
    red, blue = WEIGHTS[matrix]
    luma = rgb @ [red, 1 - red - blue, blue]
    chroma = [(rgb[..., 2] - luma) / (2 - 2 * blue), (rgb[..., 0] - luma) / (2 - 2 * red)]
    unit, top = 2 ** (bits - 8), 2**bits - 1
    planes = [luma * top if full else (16 + 219 * luma) * unit]
    planes += [128 * unit + c[::2, ::2] * (top if full else 224 * unit) for c in chroma]
    frame = av.VideoFrame(rgb.shape[1], rgb.shape[0], "yuv420p" if bits == 8 else "yuv420p10le")
    for plane, values in zip(frame.planes, planes, strict=True):
        rows = np.zeros((plane.height, plane.line_size // (1 if bits == 8 else 2)), np.uint8 if bits == 8 else "<u2")
        rows[:, : plane.width] = values.round()
        plane.update(rows.tobytes())
    return frame


def store(path, frames=None, matrix=1, full=False, bits=8, tags=None, more=None, codec="libx264", **kwargs):
    """`tags` overrides what the file says about its pixels."""
    frames = scene() if frames is None else frames
    planes = [yuv(f / 255 if f.dtype == np.uint8 else f, matrix, full, bits) for f in frames]
    tags = {"colorspace": matrix, "color_range": 2 if full else 1} | (tags or {})

    def setup(stream):
        for target in (stream.codec_context, *planes):
            for name, value in tags.items():
                setattr(target, name, value)
        if more:
            more(stream)

    return write(path, planes, codec=codec, pix_fmt=planes[0].format.name, setup=setup, **{"options": X264} | kwargs)


def turned(path, degrees, mirror=False, told=True):
    """FFmpeg's convention: shown after turning anticlockwise, then mirroring."""
    stored = np.rot90(scene()[:, :, ::-1] if mirror else scene(), -degrees // 90, (1, 2))
    return store(path, stored, more=(lambda s: s.set_display_rotation(degrees, hflip=mirror)) if told else None)


def squeezed(path):
    return store(path, scene(width=48), more=lambda s: setattr(s.codec_context, "sample_aspect_ratio", Fraction(2)))


def hdr(path, transfer, **wrong):
    """The scene with SDR white at 203 nits, in BT.2020 primaries."""
    to_2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * (scene() / 255) ** 2.4 @ to_2020.T
    if transfer == 16:
        y = (nits / 1e4) ** (2610 / 16384)
        signal = ((3424 / 4096 + 2413 / 128 * y) / (1 + 2392 / 128 * y)) ** (2523 / 32)
    else:
        light = nits / 1000 * (nits / 1000 @ [0.2627, 0.6780, 0.0593])[..., None] ** (-0.2 / 1.2)
        high = 0.17883277 * np.log(np.maximum(12 * light - 0.28466892, 1e-9)) + 0.55991073
        signal = np.where(light <= 1 / 12, np.sqrt(3 * light), high)
    return store(path, signal, 9, bits=10, tags={"color_trc": transfer, "color_primaries": 9} | wrong)


def animation(path, **options):
    first, *rest = map(Image.fromarray, scene())
    first.save(path, save_all=True, append_images=rest, duration=[60, 60, 70, 60] * 2 + [60], **options)


def frame_folder(path):
    path.mkdir()
    for number, frame in enumerate(scene(), 5):
        Image.fromarray(frame).save(path / f"{number}.png")


def miscounted(path):
    """An AVI whose headers claim 900 frames."""
    write(path, scene(), codec="ffv1", pix_fmt="bgr0", options={})
    raw = bytearray(path.read_bytes())
    for at in (raw.index(b"avih") + 24, raw.index(b"strh") + 40):
        assert raw[at] == FRAMES
        raw[at : at + 4] = (900).to_bytes(4, "little")
    path.write_bytes(raw)


def variable_rate(path):
    times = [0, 20, 40, 62, 100, 125, 150, 160, 187, 250, 312, 330, 375, 437, 500, 540]
    store(path, scene(levels=[40 + 20 * int((t + 1) / 62.5) for t in times]), times=times)


LOSSY = {"crf": "12", "preset": "veryfast", "bf": "2"}
WAYS = {  # file name: (writer, tolerance in levels of 255)
    "bt709.mp4": (store, 3),
    "bt601.mp4": (lambda p: store(p, matrix=6), 3),
    "bt709-full.mp4": (lambda p: store(p, full=True), 3),
    "bt601-full.mov": (lambda p: store(p, matrix=6, full=True), 3),
    "untagged-small.mp4": (lambda p: store(p, matrix=6, tags={"colorspace": 2, "color_range": 0}), 3),
    "untagged-hd.mp4": (lambda p: store(p, scene(640, 960), tags={"colorspace": 2, "color_range": 0}), 3),
    "ten-bit.mkv": (lambda p: store(p, bits=10), 3),
    "ten-bit-full.mp4": (lambda p: store(p, bits=10, full=True), 3),
    "vp9.webm": (lambda p: store(p, codec="libvpx-vp9", options={"lossless": "1", "cpu-used": "8"}), 3),
    "hevc.mov": (lambda p: store(p, codec="libx265", options={"x265-params": "lossless=1:log-level=0"}), 3),
    "b-frames.mp4": (lambda p: store(p, options=LOSSY), 5),
    "b-frames.avi": (lambda p: store(p, options=LOSSY), 5),
    "b-frames.ts": (lambda p: store(p, options=LOSSY), 5),
    "late-start.mkv": (lambda p: store(p, times=[5000 + round(62.5 * n) for n in range(FRAMES)]), 3),
    "turned-90.mp4": (lambda p: turned(p, 90), 3),
    "turned-180.mp4": (lambda p: turned(p, 180), 3),
    "turned-270.mov": (lambda p: turned(p, -90), 3),
    "mirrored.mp4": (lambda p: turned(p, 0, mirror=True), 3),
    "turned-and-mirrored.mp4": (lambda p: turned(p, 90, mirror=True), 3),
    "wide-pixels.mp4": (squeezed, 3),
    "odd-size.mkv": (lambda p: write(p, scene(67, 101)), 1),
    "48-fps.mp4": (lambda p: store(p, np.repeat(scene(), 3, 0), fps=48), 3),
    "variable-rate.mkv": (variable_rate, 3),
    "miscounted.avi": (miscounted, 0),
    "interlaced.mp4": (lambda p: store(p, options=LOSSY | {"flags": "+ildct"}), 5),
    "pq.mp4": (lambda p: hdr(p, 16), 10),  # rounding to 10 bits alone moves the red of the green patch by 9
    "hlg.mov": (lambda p: hdr(p, 18), 6),
    "animated.gif": (animation, 0),
    "animated.webp": (lambda p: animation(p, lossless=True), 0),
    "animated.png": (animation, 0),
    "a-gif-named.mp4": (lambda p: animation(p, format="GIF"), 0),
    "frames": (frame_folder, 0),
}


@pytest.mark.parametrize("name", WAYS)
def test_the_scene_decodes_the_same(tmp_path, name):
    writer, tolerance = WAYS[name]
    writer(tmp_path / name)
    info = video.probe(File(str(tmp_path / name)), 16)
    assert info.frames_at(16) in ((9, 10) if name.startswith("variable") else (9,))
    assert info.width / info.height == pytest.approx(1.5, abs=0.01)
    assert error(decode(tmp_path / name)) <= tolerance
    assert error(decode(tmp_path / name, (5, HEIGHT, WIDTH), start=4), scene()[4:]) <= tolerance


@pytest.mark.parametrize(
    ("like", "mislabel"),
    [
        ("b-frames.mp4", lambda p: store(p, matrix=6, tags={"colorspace": 1})),
        ("b-frames.mp4", lambda p: store(p, matrix=1, tags={"colorspace": 6})),
        ("b-frames.mp4", lambda p: store(p, full=True, tags={"color_range": 1})),
        ("b-frames.mp4", lambda p: store(p, tags={"color_range": 2})),
        ("b-frames.mp4", lambda p: turned(p, 180, told=False)),
        ("b-frames.mp4", lambda p: turned(p, 0, mirror=True, told=False)),
        ("b-frames.mp4", lambda p: store(p, fps=20)),
        ("pq.mp4", lambda p: hdr(p, 16, color_trc=1)),
        ("pq.mp4", lambda p: hdr(p, 16, color_primaries=1)),
        ("pq.mp4", lambda p: hdr(p, 16, colorspace=1)),
        ("pq.mp4", lambda p: hdr(p, 16, color_range=2)),
        ("hlg.mov", lambda p: hdr(p, 18, color_trc=1)),
    ],
)
def test_a_wrong_matrix_range_turn_curve_or_speed_exceeds_the_tolerance(tmp_path, like, mislabel):
    """`b-frames.mp4` has the loosest tolerance of the formats that are not HDR."""
    assert error(decode(mislabel(tmp_path / "a.mp4"))) > 1.5 * WAYS[like][1]


@pytest.mark.parametrize("ending", ["jpg", "png", "webp"])
@pytest.mark.parametrize(
    ("orientation", "undo"),
    [(6, np.rot90), (8, lambda x: np.rot90(x, -1)), (3, lambda x: np.rot90(x, 2)), (2, np.fliplr)],
)
def test_exif_orientation(tmp_path, ending, orientation, undo):
    exif = Image.Exif()
    exif[274] = orientation
    Image.fromarray(undo(scene()[0])).save(tmp_path / f"a.{ending}", exif=exif, quality=98, lossless=True)
    assert error(decode(tmp_path / f"a.{ending}", (1, HEIGHT, WIDTH))) <= 3


def test_transparent_and_sixteen_bit_pictures(tmp_path):
    Image.new("RGBA", (16, 16), (0, 0, 0, 0)).save(tmp_path / "clear.png")
    Image.fromarray(np.full((16, 16), 100 * 257, np.uint16)).save(tmp_path / "deep.png")
    assert (decode(tmp_path / "clear.png", (1, 16, 16)) == 255).all()
    assert (decode(tmp_path / "deep.png", (1, 16, 16)) == 100).all()


def test_hdr_highlights_stay_apart(tmp_path):
    frames = np.broadcast_to(np.array([0.58, 0.63, 0.75])[:, None, None, None], (3, 16, 16, 3))  # 200 to 1000 nits
    path = store(tmp_path / "a.mp4", frames, 9, bits=10, tags={"color_trc": 16, "color_primaries": 9})
    white, brighter, brightest = decode(path, (3, 16, 16))[:, 8, 8, 0].tolist()
    assert 230 < white < brighter - 3 < brightest - 6 < 249


def test_a_wider_clip_is_cropped_in_the_middle(tmp_path):
    assert (decode(write(tmp_path / "a.mp4", scene()), (FRAMES, 64, 32)) == scene()[:, :, 32:64]).all()


@given(st.sampled_from([5, 12, 16, 24, 25, 30, 60]), st.sampled_from(["mp4", "mkv", "ts", "avi"]), st.integers(0, 20))
def test_any_window_shows_the_frames_of_its_instants(tmp_path_factory, fps, ending, start):
    path = write(tmp_path_factory.mktemp("v") / f"a.{ending}", grey(0, 2 * fps, 16, 16), fps, options=X264 | {"g": "7"})
    shown = decode(path, (9, 16, 16), start)[:, 0, 0, 0] / 2 / fps
    late = np.arange(start, start + 9) / 16 - shown
    assert (late > -0.0111).all() and (late < 1 / fps).all()


def test_a_truncated_file_gives_the_frames_that_it_has(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (40, 32, 32, 3), np.uint8)
    path = write(tmp_path / "a.mkv", noise)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    count = video.probe(File(str(path)), 16).frames_at(16)
    assert 15 <= count <= 20
    assert (decode(path, (count, 32, 32)) == noise[:count]).all()


@pytest.mark.parametrize(
    "playlist",
    ["ffconcat version 1.0\nfile real.ts\n", "#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{}\n#EXT-X-ENDLIST\n"],
)
def test_a_playlist_is_not_followed(tmp_path, monkeypatch, playlist):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "list.mp4").write_text(playlist.format(store(tmp_path / "real.ts")))
    with pytest.raises(Unusable, match="not a video"):
        decode(tmp_path / "list.mp4")


def test_damage_in_the_middle_is_not_trained_on(tmp_path):
    noise = np.random.default_rng(0).integers(0, 256, (FRAMES, 64, 64, 3), np.uint8)
    raw = bytearray(store(tmp_path / "a.mp4", noise, options=LOSSY).read_bytes())
    raw[len(raw) // 2 : len(raw) // 2 + 600] = b"\xff" * 600
    (tmp_path / "a.mp4").write_bytes(raw)
    with pytest.raises(Unusable, match="damaged"):
        decode(tmp_path / "a.mp4")


OTHER_CONTAINERS = ["b-frames.avi", "b-frames.ts", "vp9.webm", "animated.webp", "animated.png"]


@pytest.mark.parametrize(
    "name",
    ["b-frames.mp4", "animated.gif", *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHER_CONTAINERS)],
)
def test_a_damaged_file_is_read_or_rejected_and_never_crashes(tmp_path, name):
    WAYS[name][0](path := tmp_path / name)
    whole, random, rejected = np.frombuffer(path.read_bytes(), np.uint8), np.random.default_rng(0), 0
    for attempt in range(30):
        raw = whole[: random.integers(len(whole)) if attempt % 3 == 0 else None].copy()
        raw[random.integers(len(raw), size=4)] = random.integers(256, size=4)
        path.write_bytes(raw.tobytes())
        try:
            assert decode(path, (5, 16, 16), start=attempt % 2).shape == (5, 16, 16, 3)
        except Unusable:
            rejected += 1
    assert rejected


def test_frames_past_the_limit_are_refused(tmp_path, monkeypatch):
    Image.fromarray(scene()[0]).save(tmp_path / "a.png")
    monkeypatch.setattr(pictures, "MAX_PIXELS", HEIGHT * WIDTH - 1)
    for path in (tmp_path / "a.png", store(tmp_path / "a.mp4")):
        with pytest.raises(Unusable, match="96x64 frames have more than"):
            video.probe(File(str(path)), 16)


def test_a_stream_that_grows_past_the_limit_is_not_decoded(tmp_path, monkeypatch):
    parts = [
        write(tmp_path / f"{n}.ts", grey(0, 9, side, side), times=range(563 * n, 563 * (n + 1), 63))
        for n, side in enumerate((32, 512))
    ]
    (path := tmp_path / "a.ts").write_bytes(b"".join(part.read_bytes() for part in parts))
    assert decode(path, (17, 32, 32)).shape == (17, 32, 32, 3)
    monkeypatch.setattr(containers, "MAX_PIXELS", 128 * 128)
    with pytest.raises(Unusable):
        decode(path, (17, 32, 32))


def tagged(path, matrix):
    def setup(stream):
        stream.codec_context.colorspace = matrix

    frames = [yuv(frame / 255, 6, False, 8) for frame in scene()]
    return write(path, frames, codec="libx264", pix_fmt="yuv420p", options=X264, setup=setup)


def test_a_reserved_matrix_counts_as_none_and_an_exotic_one_is_refused_by_the_probe(tmp_path):
    assert error(decode(tagged(tmp_path / "reserved.mkv", 3))) <= 3
    with pytest.raises(Unusable, match="colour matrix"):
        video.probe(File(str(tagged(tmp_path / "ycgco.mkv", 8))), 16)


def test_a_colon_in_a_path_is_no_protocol(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    writer.write_video("exp:1/a.mp4", scene(), 16)
    assert error(decode(tmp_path / "exp:1/a.mp4")) <= 6


@pytest.mark.parametrize("whole", [True, False])
def test_written_samples_are_tagged_and_read_back(tmp_path, whole):
    writer.write_video(tmp_path / "new/a.mp4", scene() if whole else iter(np.split(scene(), [1, 5])), 16)
    with av.open(str(tmp_path / "new/a.mp4")) as container:
        frames = list(container.decode(video=0))
    assert (len(frames), frames[0].format.name, frames[0].colorspace) == (FRAMES, "yuv420p", 1)
    assert error(decode(tmp_path / "new/a.mp4")) <= 6
