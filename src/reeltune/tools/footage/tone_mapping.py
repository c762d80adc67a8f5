"""The data loader's tone mapping as a 3D look-up table, which FFmpeg applies fast enough for frames at full size."""

import functools
import tempfile
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorRange, Colorspace, ColorTrc, VideoReformatter

from reeltune.common.data.media import frames

_POINTS = 65  # of the table, along each colour


def to_sdr(frame: av.VideoFrame, scaler: VideoReformatter) -> av.VideoFrame:
    """An HDR or BT.2020 frame in YUV, as 16-bit RGB with BT.709's colours."""
    is_full_range = frame.color_range == ColorRange.JPEG
    graph = _graph(frame.height, frame.width, frame.color_primaries, frame.color_trc, is_full_range)
    matrix = Colorspace.BT2020 if frame.colorspace in frames.UNTAGGED else None
    graph.vpush(scaler.reformat(frame, format="rgb48le", src_colorspace=matrix, dst_color_range=ColorRange.JPEG))
    mapped = graph.vpull()
    mapped.color_primaries, mapped.color_trc = ColorPrimaries.BT709, ColorTrc.BT709
    return mapped


@functools.lru_cache(4)
def _graph(height: int, width: int, primaries: int, transfer: int, is_full_range: bool) -> av.filter.Graph:
    white = 65535 if is_full_range else 255 << 8  # as FFmpeg widens it
    levels = np.minimum(np.linspace(0, 65535 * 65535 / white, _POINTS), 65535).round().astype(np.uint16)
    colours = np.stack(np.meshgrid(levels, levels, levels, indexing="ij")[::-1], -1)  # red changes fastest
    grid = av.VideoFrame.from_ndarray(colours.reshape(_POINTS**2, _POINTS, 3), format="rgb48le")
    grid.color_primaries, grid.color_trc = primaries, transfer
    table = frames.to_rgb(grid, (grid.height, grid.width), grid.height, grid.width, VideoReformatter())

    graph = av.filter.Graph()
    source = graph.add_buffer(width=width, height=height, format=grid.format, time_base=Fraction(1, 1000))
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.cube")
        np.savetxt(path, table.reshape(-1, 3) / 255, "%.4f", header=f"LUT_3D_SIZE {_POINTS}", comments="")
        graph.link_nodes(source, graph.add("lut3d", file=str(path)), graph.add("buffersink")).configure()
    return graph
