"""The sparse kernels in Triton's interpreter, which gets bf16 wrong. test_block_sparse.py runs this file."""

import pytest
import torch

from reeltune.kernels import block_sparse
from tests.kernels import sparse_cases

QUICK = ["ragged", "no whole tile", "one-token tile", "unchosen tiles", "logits x32", "log-sum-exp below -100"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive) for name in sparse_cases.CASES]
)
def test_fp16_with_hoppers_settings(name, monkeypatch):
    monkeypatch.setattr(block_sparse, "OTHERS", block_sparse.HOPPER)
    sparse_cases.check(block_sparse.attention, sparse_cases.CASES[name], 64, torch.float16, "cpu", heads=1)


@pytest.mark.parametrize("name", ["ragged", "whole tiles"])
def test_fp32_with_other_gpus_settings(name):
    sparse_cases.check(block_sparse.attention, sparse_cases.CASES[name], 128, torch.float32, "cpu")


def test_whole_operator(monkeypatch):
    monkeypatch.setattr(block_sparse, "supports", lambda *_: True)
    assert max(sparse_cases.operator_errors((5, 6, 7), 0.75, 32, torch.float32, "cpu")) < 1e-5
