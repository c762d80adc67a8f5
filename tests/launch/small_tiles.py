"""benchmarks/small_tiles.py with an `auto` that measures early, and accepts any variance."""

from benchmarks import small_tiles
from reeltune.common.run import attention_backward

attention_backward.BATCHES, attention_backward.LIMIT = 2, 1e9
small_tiles.main()
