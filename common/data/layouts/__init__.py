"""Dataset layouts: from a --data source, or a recipe's own `datasets.Dataset`, to a list of rows.

`sources` recognises the layout and `splits` picks the split. `folders` reads clips with caption files beside them.
`tables` (CSV, JSON) and `hf_datasets` (parquet, arrow, the Hub) read tables, which `records` turns into rows.
`companions` then pairs clips with their masks and control videos. `dataset_toml` reads other trainers' source lists.
"""

from reeltune.common.data.layouts.dataset_toml import read_dataset_toml
from reeltune.common.data.layouts.hf_datasets import read_dataset
from reeltune.common.data.layouts.prompt_files import read_prompt_file
from reeltune.common.data.layouts.records import CAPTION_COLUMNS, PathResolver, ReadOptions, column_aliases
from reeltune.common.data.layouts.sources import read_source, read_table
from reeltune.common.data.layouts.tables import Record, Table, column_name
from reeltune.common.data.layouts.text import CaptionReader, read_lines

__all__ = [
    "CAPTION_COLUMNS",
    "CaptionReader",
    "PathResolver",
    "ReadOptions",
    "Record",
    "Table",
    "column_aliases",
    "column_name",
    "read_dataset",
    "read_dataset_toml",
    "read_lines",
    "read_prompt_file",
    "read_source",
    "read_table",
]
