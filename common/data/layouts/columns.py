"""Which column of a table holds what."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from reeltune.common.data.layouts.tables import column_name
from reeltune.common.data.layouts.text import CaptionFiles
from reeltune.common.errors import UserError

# Groups in order of preference. Two names of one group in a table are ambiguous.
CLIP_COLUMNS = (
    ("latents", "latent", "latent_path", "latents_path", "vae_latent"),
    ("video", "video_path", "video_file_name", "video_file", "videos", "clip", "mp4", "webm", "mov", "mkv"),
    ("file_name", "filename", "file_path", "filepath", "file", "path", "media_path", "media"),
    ("image", "image_path", "image_file_name", "image_file", "images", "jpg", "jpeg", "png", "webp", "gif"),
    ("video_file_names", "file_names"),
)
CAPTION_COLUMNS = (("caption", "captions", "cap", "prompt", "prompts"), ("text", "txt"), ("description",))
ALIASES = {"control_video": ("control", "control_path"), "reference_image": ("reference", "ref_image")}


def spellings(column: str) -> tuple[str, ...]:
    return column, f"{column}_path", f"{column}_file_name", *ALIASES.get(column, ())


@dataclass(frozen=True)
class Wanted:
    """What to take from a source."""

    split: str | None = None
    held_out: bool = False
    video_column: str | None = None
    caption_column: str | None = None
    other_media: tuple[str, ...] = ()
    caption_files: CaptionFiles = field(default_factory=CaptionFiles)

    def known(self) -> set[str]:
        chosen = [column_name(name) for name in (self.video_column, self.caption_column) if name]
        return {name for group in (*CLIP_COLUMNS, *CAPTION_COLUMNS, chosen) for name in group}

    def clip_columns(self, columns: Collection[str], source: str) -> list[str]:
        """A row's clip is in the first of these that it fills: tables that mix clips and stills have two."""
        return _choose(columns, CLIP_COLUMNS, self.video_column, "--video-column", source)

    def caption(self, columns: Collection[str], source: str) -> str | None:
        return next(iter(_choose(columns, CAPTION_COLUMNS, self.caption_column, "--caption-column", source)), None)


def _choose(
    columns: Collection[str], groups: Sequence[Sequence[str]], chosen: str | None, flag: str, source: str
) -> list[str]:
    if chosen:
        if column_name(chosen) not in columns:
            raise UserError(f"{flag} {chosen}: {source} has no such column. It has: {listed(columns)}.")
        return [column_name(chosen)]
    found = [names for group in groups if (names := [name for name in group if name in columns])]
    if found and len(found[0]) > 1:
        raise UserError(f"{source} has the columns {' and '.join(found[0])}. Choose one with {flag}.")
    return [name for names in found for name in names]


def listed(columns: Iterable[str]) -> str:
    return ", ".join([name[:40] for name in columns][:30]) or "none"
