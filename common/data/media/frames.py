"""Converting a decoded frame to RGB as a player would show it: orientation, fields, scaling and colour.

HDR and wide-gamut frames become the BT.709 that video models were trained on (ITU-R BT.2100, BT.2087, BT.2408).
"""

from fractions import Fraction

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, Interpolation, VideoReformatter

from reeltune.common.data.rows import Unusable

SCALING = (
    Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT | Interpolation.FULL_CHR_H_INP
)
UNTAGGED = (2, 3)  # matrices, as ITU-T H.273 numbers them: unspecified, and reserved, which some VP9 encoders write
_CONVERTIBLE = (0, 1, 4, 5, 6, 7, 9, *UNTAGGED)

HDR = PQ, HLG = ColorTrc.SMPTE2084, ColorTrc.ARIB_STD_B67

_WHITE = 203.0  # nits of diffuse white in an HDR picture
_KNEE = 0.7  # light below this share of white is kept as it is
_GAMMA = 2.4
_LUMA = np.array([0.2627, 0.6780, 0.0593], np.float32)
_TO_BT709 = np.array([[1.6605, -0.5876, -0.0728], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1187]], np.float32)


def check_matrix(frame: av.VideoFrame) -> None:
    """Refuse a frame whose colour matrix FFmpeg cannot convert to RGB."""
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


def is_wide_gamut(primaries: int, transfer: int) -> bool:
    """Whether colours with these tags are HDR or BT.2020, and so must be converted."""
    return transfer in HDR or primaries == ColorPrimaries.BT2020


def is_high_definition(frame: av.VideoFrame) -> bool:
    """Whether players take it for BT.709, and not BT.601, if it is untagged. They go by the size."""
    return max(frame.width, frame.height) >= 1280 or min(frame.width, frame.height) > 576


def has_alpha(frame: av.VideoFrame) -> bool:
    """Whether it has a channel for transparency."""
    return any(component.is_alpha for component in frame.format.components)


def to_rgb(
    frame: av.VideoFrame,
    displayed: tuple[int, int],
    height: int,
    width: int,
    scaler: VideoReformatter,
    background: int = 255,
) -> np.ndarray:
    """uint8 [height, width, 3], scaled to cover and centre-cropped.

    `displayed` is its size on a screen, and `background` the grey level behind what is transparent.
    """
    transpose, mirror, flip = orientation(frame)
    if frame.interlaced_frame:
        frame = _one_field(frame)
    scale = max(height / displayed[0], width / displayed[1])
    tall, wide = max(height, round(displayed[0] * scale)), max(width, round(displayed[1] * scale))
    wide_gamut, alpha = is_wide_gamut(frame.color_primaries, frame.color_trc), has_alpha(frame)
    matrix = None
    if frame.colorspace in UNTAGGED and not frame.format.is_rgb:
        by_size = Colorspace.ITU709 if is_high_definition(frame) else Colorspace.ITU601
        matrix = Colorspace.BT2020 if wide_gamut else by_size
    pixels: np.ndarray = scaler.reformat(
        frame,
        width=tall if transpose else wide,
        height=wide if transpose else tall,
        format=("rgba64le" if alpha else "rgb48le") if wide_gamut else "rgba" if alpha else "rgb24",
        src_colorspace=matrix,
        dst_color_range=ColorRange.JPEG,
        interpolation=SCALING,
        threads=1,
    ).to_ndarray()
    pixels = (pixels.swapaxes(0, 1) if transpose else pixels)[:: -1 if flip else 1, :: -1 if mirror else 1]
    top, left = (tall - height) // 2, (wide - width) // 2
    pixels = pixels[top : top + height, left : left + width]
    colour = pixels[..., :3]
    if wide_gamut:
        # FFmpeg widens limited-range white to 255 << 8, not 65535. On the PQ curve that is 4% of the light.
        white = 65535 if frame.format.is_rgb or frame.color_range == ColorRange.JPEG else 255 << 8
        colour = _to_sdr(np.minimum(colour / np.float32(white), 1), frame.color_trc, frame.color_primaries)
    if not alpha:
        return colour
    opacity = pixels[..., 3:] / np.float32(np.iinfo(pixels.dtype).max)
    return np.rint(colour * opacity + background * (1 - opacity)).astype(np.uint8)


def _one_field(frame: av.VideoFrame) -> av.VideoFrame:
    """Deinterlace by keeping the top field. The two fields show different instants, so together they comb."""
    graph = av.filter.Graph()
    source = graph.add_buffer(width=frame.width, height=frame.height, format=frame.format, time_base=Fraction(1, 1000))
    graph.link_nodes(source, graph.add("field", "top"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    return graph.vpull()


def _to_sdr(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Tone-map RGB in [0, 1] to BT.709 uint8. The curve is fixed, so brightness cannot flicker between frames."""
    if transfer == PQ:
        root = signal ** (1 / 78.84375)
        light = (np.maximum(root - 0.8359375, 0) / (18.8515625 - 18.6875 * root)) ** (1 / 0.1593017578) * (1e4 / _WHITE)
    elif transfer == HLG:
        scene = np.where(signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12)
        light = scene * (scene @ _LUMA)[..., None] ** 0.2 * (1000 / _WHITE)
    else:
        light = signal**_GAMMA
    if primaries != ColorPrimaries.BT709:  # HDR that does not name its primaries has BT.2020's
        light = np.maximum(light @ _TO_BT709.T, 0)
    if transfer in HDR:  # squeeze the brightest channel and scale the others with it, which keeps the hue
        peak = np.maximum(light.max(axis=-1, keepdims=True), _KNEE)
        over = (peak - _KNEE) / (1 - _KNEE)
        light = light * (_KNEE + (1 - _KNEE) * over / (1 + over)) / peak
    return np.rint(np.minimum(light, 1) ** (1 / _GAMMA) * 255).astype(np.uint8)
