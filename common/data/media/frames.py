"""One decoded frame as a player would show it, in RGB at the size asked for."""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, Interpolation, VideoReformatter

from reeltune.common.data.media import color
from reeltune.common.data.rows import Unusable

SCALING = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
_UNTAGGED = (2, 3)  # matrices, as ITU-T H.273 numbers them: unspecified, and reserved, which some VP9 encoders write
_CONVERTIBLE = (0, 1, 4, 5, 6, 7, 9, *_UNTAGGED)


def check_matrix(frame: av.VideoFrame) -> None:
    if frame.colorspace not in _CONVERTIBLE and not frame.format.is_rgb:
        reason = f"its colour matrix (number {frame.colorspace}, such as YCgCo or ICtCp) cannot be converted"
        raise Unusable(reason, "Export it as BT.709.")


def orientation(frame: av.VideoFrame) -> tuple[bool, bool, bool]:
    """Whether to transpose, then mirror left to right, then top to bottom."""
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return False, False, False
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()  # x' = a x + c y, y' = b x + d y
    return (True, c < 0, b < 0) if abs(b) > abs(a) else (False, a < 0, d < 0)


def fit(frame: av.VideoFrame, shown: tuple[int, int], height: int, width: int, scaler: VideoReformatter) -> np.ndarray:
    """uint8 [height, width, 3], scaled to cover and centre-cropped. `shown` is the size at which it is displayed."""
    transpose, mirror, flip = orientation(frame)
    if frame.interlaced_frame:
        frame = _one_field(frame)
    scale = max(height / shown[0], width / shown[1])
    tall, wide = max(height, round(shown[0] * scale)), max(width, round(shown[1] * scale))
    wide_gamut = frame.color_trc in color.HDR or frame.color_primaries == ColorPrimaries.BT2020
    matrix = None
    if frame.colorspace in _UNTAGGED and not frame.format.is_rgb:  # players go by the size
        high_definition = max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576
        matrix = Colorspace.BT2020 if wide_gamut else Colorspace.ITU709 if high_definition else Colorspace.ITU601
    pixels = scaler.reformat(
        frame,
        width=tall if transpose else wide,
        height=wide if transpose else tall,
        format="rgb48le" if wide_gamut else "rgb24",
        src_colorspace=matrix,
        dst_color_range=ColorRange.JPEG,
        interpolation=SCALING,
        threads=1,
    ).to_ndarray()
    pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[:: -1 if flip else 1, :: -1 if mirror else 1]
    top, left = (tall - height) // 2, (wide - width) // 2
    pixels = pixels[top : top + height, left : left + width]
    if not wide_gamut:
        return pixels
    # FFmpeg widens limited-range white to 255 << 8, not 65535. On the PQ curve that is 4% of the light.
    white = 65535 if frame.format.is_rgb or frame.color_range == ColorRange.JPEG else 255 << 8
    return color.to_sdr(np.minimum(pixels / np.float32(white), 1), frame.color_trc, frame.color_primaries)


def _one_field(frame: av.VideoFrame) -> av.VideoFrame:
    """The two fields of an interlaced frame show different instants; together they comb."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000))
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()
