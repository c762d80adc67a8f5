"""Shards that any layout wrote are read by any other."""

from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.distributed.world import World
from reeltune.common.run import checkpoints

cuts = st.sets(st.integers(1, 59), max_size=5).map(lambda inner: list(pairwise([0, *sorted(inner), 60])))


def write(folder, values, ranges):
    files = {}
    for rank, (start, stop) in enumerate(ranges):
        shards = [(f"a@b/{kind}@{start}", sign * values[start:stop]) for kind, sign in (("x", 1), ("y", -1))]
        files |= checkpoints.write_tensors(folder, f"rank{rank}", shards, World.single("cpu"), "test")
    return files


@given(cuts, cuts, st.sampled_from([1, 2**28]))
def test_any_split_reads_back_in_any_other(tmp_path_factory, written, read, file_bytes):
    folder, values = tmp_path_factory.mktemp("state"), torch.arange(60.0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(checkpoints, "_FILE_BYTES", file_bytes)
        reader = checkpoints.ShardReader(folder, write(folder, values, written))
    for start, stop in read:
        assert torch.equal(reader.read_into(torch.empty(stop - start), "a@b/y", start), -values[start:stop])
    assert torch.equal(reader.whole("a@b/x", (6, 10)), values.view(6, 10))


def test_a_gap_is_an_error(tmp_path):
    reader = checkpoints.ShardReader(tmp_path, write(tmp_path, torch.arange(60.0), [(0, 20), (21, 60)]))
    with pytest.raises(KeyError, match="59 of the 60"):
        reader.whole("a@b/x", (60,))
