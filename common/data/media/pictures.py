"""Stills, GIF, animated WebP and folders of frames, read with Pillow."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import numpy as np
from PIL import Image, ImageCms, ImageOps

from reeltune.common.data.rows import MAX_PIXELS, File, Media, Unusable, frame_files

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")  # not EPS, which would start Ghostscript
_MAGIC_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*")


def is_folder(media: Media) -> bool:
    """Whether it is a folder of frames."""
    return isinstance(media, File) and os.path.isdir(media.path)


def is_picture(media: Media) -> bool:
    """Whether Pillow reads it, by its first bytes: downloads often have the wrong extension, and cells have none."""
    if is_folder(media):
        return True
    with media.open() as stream:
        start = stream.read(12)
    if start[4:] in (b"ftypheic", b"ftypheix", b"ftypmif1"):
        raise Unusable("HEIC pictures cannot be read", "Export it as JPEG or PNG.")
    return start.startswith(_MAGIC_BYTES) or start[8:] == b"WEBP" or start[4:] in (b"ftypavif", b"ftypavis")


def check_frame(width: int, height: int) -> None:
    """Refuse frames that are too large to decode safely."""
    if width * height > MAX_PIXELS:
        raise Unusable(f"its {width}x{height} frames have more than {MAX_PIXELS:,} pixels", "Scale it down.")


@contextmanager
def _open(media: Media) -> Iterator[Image.Image]:
    try:
        with media.open() as stream, Image.open(stream, formats=_FORMATS) as image:
            check_frame(*image.size)
            yield image
    except Image.DecompressionBombError:
        raise Unusable(f"it has more than {MAX_PIXELS:,} pixels", "Scale it down.") from None
    except Unusable:
        raise
    except Exception as error:  # Pillow's parsers raise whatever a damaged file runs them into
        raise Unusable(f"the picture is damaged ({error})", "Copy or export it again.") from None


def timed_frames(media: Media, fps: float) -> Iterator[tuple[float, float, Image.Image]]:
    """Each frame with its start and end in seconds. A folder's frames are taken to be at `fps`."""
    if isinstance(media, File) and is_folder(media):
        for number, path in enumerate(frame_files(media.path)):
            with _open(File(path)) as image:
                yield number / fps, (number + 1) / fps, ImageOps.exif_transpose(image)
        return
    with _open(media) as image:
        now = 0.0
        animated = image.format in ("GIF", "WEBP", "PNG", "AVIF")  # a phone's JPEG has previews as further frames
        for number in range(getattr(image, "n_frames", 1) if animated else 1):
            image.seek(number)
            frame = ImageOps.exif_transpose(image)
            milliseconds = image.info.get("duration") or 0
            end = now + (milliseconds if milliseconds > 10 else 100) / 1000  # as browsers play a delay of 0 or 10
            yield now, end, frame
            now = end


def to_rgb(image: Image.Image) -> np.ndarray:
    """A picture as uint8 sRGB, with white behind what is transparent."""
    profile = image.info.get("icc_profile")
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey, not scale it
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA")).convert("RGB")
    if profile and image.mode in ("RGB", "CMYK"):
        with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
            srgb = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
    return np.asarray(image.convert("RGB"))
