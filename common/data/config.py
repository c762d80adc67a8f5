"""The data flags, and their checks."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any

from reeltune import ASSETS
from reeltune.common.data.rows import MAX_PIXELS
from reeltune.common.data.source import MAX_REPEATS, Source
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.models.spec import Spec


@dataclass(frozen=True)
class DataConfig:
    """The flags that say what to train on, at what size, and in what batches."""

    data: tuple[str, ...] = ()
    """Folders, index files, dataset.toml files or Hub dataset ids; the layout is recognised. One may have settings of
    its own: '{path: stills, frames: 1, repeats: 4}'. Default: the bundled demo clips."""
    repeats: tuple[int, ...] = ()
    """How often each --data source is seen in an epoch, one number a source. Default: once."""
    split: str | None = None
    """The split of --data to train on. Default: `train`, where there are splits."""
    data_config: str | None = None
    """The configuration (subset) of a dataset whose card lists several. Default: the card's default."""
    data_files: tuple[str, ...] = ()
    """Glob patterns: read only these files of the --data folder or Hub dataset."""
    video_column: str | None = None
    """The column that holds or names the clips. Default: the one with a usual name."""
    caption_column: str | None = None
    """The column that holds the captions. Default: the one with a usual name."""
    trigger: str | None = None
    """A word that replaces [trigger] in a caption, or is put before one that lacks it. A clip with none gets it."""
    val_data: str | None = None
    """Clips that are never trained on, for the held-out loss; any layout that --data takes."""
    val_split: str | None = None
    """The split of --val-data. Default: `validation` or `test`, where there are splits."""
    holdout: float = 0
    """Keep this many clips of --data (below 1: this share of them) for the held-out loss."""
    prompts: Path | None = None
    """Prompts for sample videos: text lines, or a table such as validation.json. Default: two captions."""
    negative_prompt: str = ""
    """What guidance steers away from."""
    height: int | None = None
    """Clip height in pixels. Default: the model's."""
    width: int | None = None
    """Clip width in pixels. Default: the model's."""
    frames: int | None = None
    """Clip length in frames, at the model's frame rate. Default: the model's."""
    buckets: bool = False
    """Keep each clip's aspect ratio within height x width pixels, and cut long clips into several windows."""
    batch_size: Annotated[int, Range(at_least=1)] = 1
    """Clips in one forward pass of one process."""
    grad_accum: Annotated[int, Range(at_least=1)] = 1
    """Forward passes in one step."""
    seed: int = 0
    """Decides the order of the clips, the noise and the initial weights."""
    caption_dropout: Annotated[float, Range(at_least=0, at_most=1)] = 0.0
    """The share of samples trained with an empty caption."""
    cache: Path | None = None
    """Where encoded clips and captions are kept. Default: $REELTUNE_CACHE, or ~/.cache/reeltune."""
    output: Path = Path("runs/default")
    """The run folder. The same command again resumes it."""
    dry_run: bool = False
    """Report on the data and the plan, and load no weights."""
    sample_every: Annotated[int, Range(at_least=0)] = 250
    """Steps between sample videos; 0 makes none."""

    # These are flags only in recipes whose loss uses them: see `LossConfig`.
    masks = False
    preserve = 0.0
    class_word = ""

    def sources(self) -> list[tuple[str, int]]:
        """Each source's path with its repeat count."""
        return [(source.path, source.repeats) for source in self.source_list()]

    def source_list(self) -> list[Source]:
        """The entries of --data, with --repeats applied."""
        sources = self._given_sources() or [Source(str(ASSETS / "demo"))]
        if not self.repeats:
            return sources
        if len(self.repeats) != len(sources) or not all(1 <= n <= MAX_REPEATS for n in self.repeats):
            raise UserError(
                f"--repeats needs one number from 1 to {MAX_REPEATS} for each of the {len(sources)} --data sources."
            )
        return [replace(source, repeats=n) for source, n in zip(sources, self.repeats, strict=True)]

    def resolve(self, source: Source, spec: Spec) -> Source:
        """The source with the flags' values in place of the settings that it does not have."""
        frames, height, width = self.clip_size(spec)
        buckets = self.buckets if source.buckets is None else source.buckets
        return replace(
            source,
            frames=source.frames or frames,
            height=source.height or height,
            width=source.width or width,
            buckets=buckets,
            windows=buckets if source.windows is None else source.windows,
            trigger=self._trigger(source),
            class_word=" ".join((self.class_word if source.class_word is None else source.class_word).split()),
        )

    def triggers(self) -> list[str]:
        """The trigger words of all sources."""
        return list(dict.fromkeys(filter(None, map(self._trigger, self.source_list()))))

    def data_settings(self) -> list[str | dict[str, Any]]:
        """--data as config.yaml holds it: absolute paths, and a mapping for a source with settings of its own."""
        entries = [source.absolute().changed() for source in self._given_sources()]
        return [entry if len(entry) > 1 else entry["path"] for entry in entries]

    def _given_sources(self) -> list[Source]:
        entries = [self.data] if isinstance(self.data, str | Path) else self.data or ()
        return [Source.parse(entry) for entry in entries]

    def _trigger(self, source: Source) -> str:
        word = self.trigger if source.trigger is None else source.trigger
        return "" if source.regularisation else " ".join((word or "").split())

    def clip_size(self, spec: Spec) -> tuple[int, int, int]:
        """The training size as (frames, height, width), with the model's defaults filled in."""
        return (
            spec.frames if self.frames is None else self.frames,
            spec.height if self.height is None else self.height,
            spec.width if self.width is None else self.width,
        )

    def cache_folder(self) -> Path:
        """The absolute path of the latent cache."""
        home = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
        return Path(self.cache or os.environ.get("REELTUNE_CACHE") or home / "reeltune").expanduser().absolute()

    def check(self, spec: Spec) -> None:
        """Check the flags without opening the data. It covers the `Range` of every field, a subclass's too."""
        check_ranges(self)
        check_size(spec, *self.clip_size(spec))
        sources = self.source_list()
        if all(source.regularisation for source in sources):
            raise UserError("Every source of --data is for regularisation. Add the clips to learn from.")
        for source in [*sources, *([Source.parse(self.val_data)] if self.val_data else [])]:
            check_size(spec, *self.resolve(source, spec).size, prefix=f"{source.path}: its ")
            if source.path and os.path.realpath(os.path.expanduser(source.path)) == os.path.realpath(self.output):
                raise UserError(
                    f"--output {self.output} is a data folder: its samples would become data. Pick another."
                )
        if not (0 <= self.holdout < 1 or (self.holdout >= 1 and float(self.holdout).is_integer())):
            raise UserError(f"--holdout is a whole number of clips or a share below 1, not {self.holdout}.")
        if self.holdout and self.val_data:
            raise UserError("--holdout and --val-data both choose the held-out clips. Give one of them.")
        if self.val_split and not self.val_data:
            raise UserError("--val-split chooses a split of --val-data. Give --val-data too; it may equal --data.")
        if self.prompts is not None and not Path(self.prompts).is_file():
            raise UserError(f"--prompts {self.prompts} is not a file. Give a text file with one prompt a line.")


@dataclass(frozen=True)
class LossConfig(DataConfig):
    """The flags of a recipe whose loss uses `batch.loss_mask` and `batch.class_conditioning`."""

    masks: bool = True
    """Weigh the loss by each clip's mask, where it has one, such as a.mask.png for a.mp4. White is full weight."""
    preserve: Annotated[float, Range(at_least=0)] = 0.0
    """The weight of a second loss, which holds the prediction for a caption without its trigger word to the base
    model's. 1 is usual. A step then takes over twice as long."""
    class_word: str = ""
    """What takes the trigger word's place for --preserve, such as "woman" or "dog". Default: nothing."""

    def check(self, spec: Spec) -> None:
        super().check(spec)
        if not self.preserve:
            return
        if getattr(self, "full", False):
            raise UserError(
                "--preserve turns the LoRA off to ask the base model, and --full has no LoRA. "
                "Use a regularisation source instead: see docs/controls.md."
            )
        for source in self.source_list():
            if not source.regularisation and not self._trigger(source):
                raise UserError(
                    f"--preserve would hold back what {source.path} teaches, since its captions have no trigger word "
                    "to take out. Give --trigger, and --class-word for what the word stands for."
                )


def check_size(spec: Spec, frames: int, height: int, width: int, prefix: str = "--") -> None:
    """Refuse a clip size that the model cannot take, and name the nearest that it can."""

    def nearest(value: int, step: int, least: int) -> str:
        below = value - (value - least) % step
        return f"{below} or {below + step}" if below >= least else str(least)

    multiple, scale = spec.size_multiple, spec.temporal_scale
    for name, value in (("height", height), ("width", width)):
        if value < multiple or value % multiple:
            raise UserError(
                f"{prefix}{name} {value} is not a positive multiple of {multiple}, which this model needs. "
                f"Use {nearest(value, multiple, multiple)}."
            )
    if frames < 1 or (frames - 1) % scale:
        raise UserError(
            f"{prefix}frames {frames} is not of the form {scale}n + 1, which this model needs. "
            f"Use {nearest(frames, scale, 1)}."
        )
    if height * width > MAX_PIXELS:
        raise UserError(f"{prefix}height {height} by width {width} is over {MAX_PIXELS:,} pixels. Use a smaller size.")
