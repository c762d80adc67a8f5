"""Reading and writing files a tensor at a time, judged by torch's and safetensors' own readers."""

from unittest.mock import patch

import psutil
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from reeltune.common.weights import tensor_files
from tests.models.foreign_files import sparse_file

SHAPES = st.lists(st.integers(0, 5), max_size=3).map(tuple)
DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@pytest.mark.parametrize("suffix", [".safetensors", ".pth"])
def test_a_file_larger_than_memory_opens(tmp_path, suffix):
    memory = psutil.virtual_memory().total + psutil.swap_memory().total
    shapes, path = {"large": (memory // 1024, 1024), "small": (3,)}, tmp_path / f"m{suffix}"
    if suffix == ".pth":
        with torch._subclasses.FakeTensorMode():
            state = {name: torch.empty(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
        with torch.serialization.skip_data(materialize_fake_tensors=True):
            torch.save(state, path)
    else:
        sparse_file(path, shapes)
    stored = tensor_files.open_file(path)[0]
    path_size, small = path.stat().st_size, stored["small"].load()
    path.unlink()
    assert path_size > memory and stored["large"].shape == shapes["large"] and small.tolist() == [0, 0, 0]


@given(SHAPES, DTYPES, st.integers(0, 2), st.integers(1, 3), st.booleans())
def test_views_in_a_pickle_keep_their_values(tmp_path_factory, shape, dtype, start, step, zipped):
    whole, path = torch.randn(4, *shape).to(dtype), tmp_path_factory.mktemp("pickle") / "m.pt"
    state = {"first": torch.randn(3), "whole": whole, "turned": whole.movedim(0, -1), "row": whole[3]}
    state["part"] = whole[..., start::step]
    torch.save(state, path, _use_new_zipfile_serialization=zipped)
    with patch("torch.UntypedStorage.from_file", side_effect=RuntimeError("unable to mmap")):
        unmapped = tensor_files.open_file(path)[0]
    for stored in (tensor_files.open_file(path)[0], unmapped):
        torch.testing.assert_close({name: tensor.load() for name, tensor in stored.items()}, state, rtol=0, atol=0)


@pytest.mark.parametrize("save", [torch.save, save_file])
def test_a_file_that_fits_in_memory_is_mapped_and_not_copied(tmp_path, save):
    save({"weight": torch.ones(1000)}, tmp_path / "m")
    stored = tensor_files.open_file(tmp_path / "m")[0]["weight"]
    first, second = stored.load(), stored.load()
    assert first.data_ptr() == second.data_ptr()


@given(st.dictionaries(st.text('ab.é"', min_size=1), SHAPES, max_size=4), DTYPES)
def test_a_streamed_file_is_safetensors(tmp_path_factory, shapes, dtype):
    tensors, path = {n: torch.randn(shape) for n, shape in shapes.items()}, tmp_path_factory.mktemp("stream") / "m"
    tensor_files.stream(path, shapes, tensors.__getitem__, dtype, {"trigger": ["猫"]})
    torch.testing.assert_close(load_file(path), {n: t.to(dtype) for n, t in tensors.items()}, rtol=0, atol=0)
    assert tensor_files.stamped_metadata(path, tensor_files.open_file(path)[1]) == {"trigger": ["猫"]}
