"""Dataset layouts: from a --data source, or a recipe's own `datasets.Dataset`, to a list of rows.

`detect` recognises the layout and `splits` picks the split. `folders` reads clips with caption files beside them.
`tables` (CSV, JSON) and `hf_datasets` (parquet, arrow, the Hub) read tables, which `records` turns into rows.
`pairing` then gives clips their masks, control videos and sound. `dataset_toml` reads other trainers' source lists.
"""

from reeltune.common.data.layouts.dataset_toml import read_dataset_toml
from reeltune.common.data.layouts.detect import read_source
from reeltune.common.data.layouts.hf_datasets import read_dataset
from reeltune.common.data.layouts.prompt_files import read_prompt_file
from reeltune.common.data.layouts.records import CAPTION_COLUMNS, PathResolver, ReadOptions, column_aliases
from reeltune.common.data.layouts.tables import Record
from reeltune.common.data.layouts.text import CaptionReader, read_lines

__all__ = [
    "CAPTION_COLUMNS",
    "CaptionReader",
    "PathResolver",
    "ReadOptions",
    "Record",
    "column_aliases",
    "read_dataset",
    "read_dataset_toml",
    "read_lines",
    "read_prompt_file",
    "read_source",
]
