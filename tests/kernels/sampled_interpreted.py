"""The sampled backward kernels in Triton's interpreter, which gets bf16 wrong. test_sampled_backward.py runs this."""

import pytest
import torch

from reeltune.kernels import sampled_backward
from tests.kernels import sampled_cases

QUICK = ["padded text", "log-sum-exp below -100"]


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[] if name in QUICK else pytest.mark.exhaustive) for name in sampled_cases.CASES]
)
def test_fp16_with_hoppers_settings(name, monkeypatch):
    monkeypatch.setattr(sampled_backward, "OTHERS", sampled_backward.HOPPER)
    sampled_cases.check(True, name, 64, torch.float16, "cpu", heads=1)


def test_fp32_with_other_gpus_settings():
    sampled_cases.check(True, "ragged", 32, torch.float32, "cpu")
