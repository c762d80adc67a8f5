"""The data pipeline: files to rows, rows to cached latents and text, and those to batches. See docs/data.md."""

from reeltune.common.data.batch import Batch
from reeltune.common.data.config import DataConfig, LossConfig
from reeltune.common.data.loader import Clips, Loader
from reeltune.common.data.media.writer import write_video
from reeltune.common.data.preparation import prepare
from reeltune.common.data.prompts import Prompt, encode_prompts
from reeltune.common.data.source import Source

__all__ = [
    "Batch",
    "Clips",
    "DataConfig",
    "Loader",
    "LossConfig",
    "Prompt",
    "Source",
    "encode_prompts",
    "prepare",
    "write_video",
]
