"""Stills, GIF, animated WebP and folders of frames, read with Pillow."""

import io
import re
import threading
from collections.abc import Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from typing import NamedTuple

import av
import numpy as np
from PIL import ExifTags, Image, ImageCms, ImageOps, UnidentifiedImageError

from reeltune.common.data.media import frames, hashing
from reeltune.common.data.rows import MAX_PIXELS, File, Media, Unusable, frame_files, is_folder

_FORMATS = ("PNG", "JPEG", "GIF", "WEBP", "BMP", "TIFF", "AVIF")  # not EPS, which would start Ghostscript
_MAGIC_BYTES = (b"\x89PNG", b"\xff\xd8\xff", b"GIF8", b"BM", b"II*\0", b"MM\0*", b"II+\0", b"MM\0+")
# Primaries and transfer as ITU-T H.273 numbers them, in PNG's cICP chunk and AVIF's colr box. Pillow reads neither.
_CODE_POINTS = {"PNG": rb"\0\0\0\x04cICP(.)(.)", "AVIF": rb"colrnclx\0(.)\0(.)"}

Area = tuple[int, int]
"""Height and width."""

_LARGE = 2**23  # pixels. A larger picture is shrunk as it is decoded
# One thread decodes all large pictures. A lock would not bound the memory: malloc keeps what each thread has freed.
_large_decoder = ThreadPoolExecutor(1, "large pictures")

_MAX_OPEN_ANIMATIONS = 16
_open_animations: list["_OpenAnimation"] = []
_animations_lock = threading.Lock()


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


class Picture(NamedTuple):
    """A decoded picture, upright and with 8 bits a sample."""

    image: Image.Image
    displayed: tuple[int, int]
    """Its height and width as stored. `image` may have been shrunk."""
    wide_gamut: tuple[int, int] | None
    """Its primaries and transfer curve, if it is HDR or BT.2020."""
    rescaled: bool
    """Whether it has deep grey samples of a kind that a release read wrongly."""

    def to_frame(self, background: int = 255) -> av.VideoFrame:
        """It as an RGB frame, with this grey level behind what is transparent."""
        image, profile = self.image, self.image.info.get("icc_profile")
        if image.has_transparency_data:
            behind = Image.new("RGBA", image.size, (background,) * 3)
            image = Image.alpha_composite(behind, image.convert("RGBA")).convert("RGB")
        if profile and image.mode in ("RGB", "CMYK") and not self.wide_gamut:
            with suppress(ImageCms.PyCMSError):  # viewers ignore a broken profile too
                srgb = ImageCms.createProfile("sRGB")
                image = ImageCms.profileToProfile(image, io.BytesIO(profile), srgb, outputMode="RGB") or image
        frame = av.VideoFrame.from_ndarray(np.asarray(image.convert("RGB")))
        if self.wide_gamut:
            frame.color_primaries, frame.color_trc = self.wide_gamut
        return frame


class TimedPicture(NamedTuple):
    """A frame with its start and end in seconds."""

    start: float
    end: float
    picture: Picture


def timed_frames(media: Media, fps: float, min_size: Area | None = None) -> Generator[TimedPicture]:
    """Each frame in turn. A folder's are taken to be at `fps`. A large one may be shrunk, down to `min_size`."""
    if is_folder(media):
        for number, path in enumerate(frame_files(media.path)):
            yield TimedPicture(number / fps, (number + 1) / fps, _first_frame(File(path), min_size))
        return
    with _open(media) as (image, wide_gamut):
        now = 0.0
        animated = image.format in ("GIF", "WEBP", "PNG", "AVIF")  # a phone's JPEG has previews as further frames
        count = getattr(image, "n_frames", 1) if animated else 1
        for number in range(count):
            image.seek(number)
            picture = _decode(image, wide_gamut, min_size, last=number == count - 1)
            milliseconds = image.info.get("duration") or 0
            end = now + (milliseconds if milliseconds > 10 else 100) / 1000  # as browsers play a delay of 0 or 10
            yield TimedPicture(now, end, picture)
            now = end


def folder_frames(folder: File, stamp: str, numbers: Sequence[int], min_size: Area) -> Iterator[Picture]:
    """The frames with these numbers, and the last one for any beyond it. `stamp` is the folder's, when probed."""
    listing, held, picture = hashing.list_frames(folder, stamp), None, None
    if not listing.paths:
        raise Unusable("its frames are gone", "Put them back.")
    for number in (min(number, len(listing.paths) - 1) for number in numbers):
        if picture is None or number != held:
            held, picture = number, _first_frame(File(listing.paths[number]), min_size)
            listing.check_unchanged(number)
        yield picture


class _OpenAnimation(NamedTuple):
    """An animation that is left open where a window ended."""

    key: tuple[str, Area]
    current: TimedPicture
    rest: Generator[TimedPicture]


def animation_frames(media: Media, stamp: str, instants: Sequence[float], min_size: Area) -> Iterator[Picture]:
    """The frame on screen at each instant. `stamp` is the file's, when probed.

    An animation decodes only from its start, so it is left open for a later window to go on from.
    """
    key = stamp, min_size
    with _animations_lock:
        behind = [each for each in _open_animations if each.key == key and each.current.start <= instants[0]]
        if nearest := max(behind, key=lambda each: each.current.start, default=None):
            _open_animations[:] = [each for each in _open_animations if each is not nearest]
    rest = nearest.rest if nearest else timed_frames(media, 1, min_size)
    current = nearest.current if nearest else next(rest)
    for instant in instants:
        while current.end <= instant and (following := next(rest, None)):
            current = following
        yield current.picture
    if current.start > 0:
        with _animations_lock:
            _open_animations.append(_OpenAnimation(key, current, rest))
            del _open_animations[:-_MAX_OPEN_ANIMATIONS]


def close_animations() -> None:
    """Close the animations that `animation_frames` left open."""
    with _animations_lock:
        _open_animations.clear()


@contextmanager
def _open(media: Media) -> Iterator[tuple[Image.Image, tuple[int, int] | None]]:
    try:
        with media.open() as stream:
            header = stream.read(2**16)
            with Image.open(stream, formats=_FORMATS) as image:
                check_frame(*image.size)
                pattern = _CODE_POINTS.get(image.format or "")
                found = re.search(pattern, header, re.DOTALL) if pattern else None
                tags = (ord(found[1]), ord(found[2])) if found else None
                yield image, tags if tags and frames.is_wide_gamut(*tags) else None
    except Image.DecompressionBombError:
        raise Unusable(f"it has more than {MAX_PIXELS:,} pixels", "Scale it down.") from None
    except UnidentifiedImageError:
        reason = "the picture is damaged, or has samples of a type that cannot be read, such as floating-point colour"
        raise Unusable(reason, "Export it again, with 8 or 16 bits a channel.") from None
    except Unusable:
        raise
    except Exception as error:  # Pillow's parsers raise whatever a damaged file runs them into
        raise Unusable(f"the picture is damaged ({error})", "Copy or export it again.") from None


def _first_frame(media: Media, min_size: Area | None) -> Picture:
    with _open(media) as (image, wide_gamut):
        return _decode(image, wide_gamut, min_size, last=True)


def _decode(image: Image.Image, wide_gamut: tuple[int, int] | None, min_size: Area | None, last: bool) -> Picture:
    """Decode the current frame. If it is the `last`, the file's own copy is freed."""
    if min_size and image.width * image.height > _LARGE:
        return _large_decoder.submit(_load, image, wide_gamut, min_size, last).result()
    return _load(image, wide_gamut, None, last)


def _load(image: Image.Image, wide_gamut: tuple[int, int] | None, min_size: Area | None, last: bool) -> Picture:
    width, height = image.size
    tags, deep = getattr(image, "tag_v2", {}), image.mode.startswith("I;16")
    bits = tags.get(ExifTags.Base.BitsPerSample, (16,))[0]
    zero_is_white = deep and tags.get(ExifTags.Base.PhotometricInterpretation) == 0  # Pillow inverts up to 8 bits
    if min_size:
        image.draft(None, (2 * max(min_size), 2 * max(min_size)))  # JPEG decodes straight to a fraction of its size
    image.load()
    orientation = image.getexif().get(ExifTags.Base.Orientation, 1)
    rescaled = image.mode == "F" or bits == 12 or zero_is_white or (deep and image.has_transparency_data)
    sideways = orientation in (5, 6, 7, 8)
    tall, wide = image.size if sideways else image.size[::-1]
    # Twice the pixels a side that are needed stay, so that the final scaling hides this coarse one.
    factor = min(tall // min_size[0], wide // min_size[1]) // 2 if min_size else 1
    shown = _shrink(image, factor, bits) if factor > 1 else _to_8_bits(image, bits).copy()
    if zero_is_white:
        shown = ImageOps.invert(shown)
    if last:
        image.close()
    shown.info = {name: shown.info[name] for name in ("icc_profile", "transparency") if name in shown.info}
    shown.getexif()[ExifTags.Base.Orientation] = orientation
    ImageOps.exif_transpose(shown, in_place=True)
    return Picture(shown, (width, height) if sideways else (height, width), wide_gamut, rescaled)


def _shrink(image: Image.Image, factor: int, bits: int) -> Image.Image:
    """Average squares of `factor` pixels, a strip at a time, so that no second full-size copy is made."""
    mode = "RGBA" if image.has_transparency_data else "CMYK" if image.mode == "CMYK" else "RGB"
    small = Image.new(mode, (-(-image.width // factor), -(-image.height // factor)))
    for top in range(0, image.height, 32 * factor):
        strip = image.crop((0, top, image.width, min(image.height, top + 32 * factor)))
        small.paste(_to_8_bits(strip, bits).convert(mode).reduce(factor), (0, top // factor))
    small.info["icc_profile"] = image.info.get("icc_profile")
    return small


def _to_8_bits(image: Image.Image, bits: int) -> Image.Image:
    """Scale deep grey to 8 bits. Pillow would clip it."""
    if image.mode.startswith("I;16"):
        levels = np.asarray(image)
        grey = Image.fromarray((levels >> (bits - 8)).astype(np.uint8))
        if image.has_transparency_data:
            grey.putalpha(Image.fromarray(levels != image.info["transparency"]))
        return grey
    if image.mode not in ("F", "I"):
        return image
    values = np.asarray(image)
    if image.mode == "F" and values.min() >= -0.01 and values.max() <= 1.01:  # filters overshoot a little
        return Image.fromarray(np.rint(values.clip(0, 1) * 255).astype(np.uint8))
    kind = "floating-point numbers outside 0 to 1" if image.mode == "F" else "signed or 32-bit integers"
    raise Unusable(f"its samples are {kind}, so what is white is not known", "Export it with 8 or 16 bits a channel.")
