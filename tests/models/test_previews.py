"""Sampling shows its progress, and a run's samples are decoded in bf16."""

import pytest
import torch

from reeltune import ASSETS
from reeltune.common import console, distill, rng
from reeltune.common.models import hunyuan, wan
from tests import tiny


def standing_still(latents, sigma, conditioning):
    return torch.zeros_like(latents)


@pytest.mark.parametrize("distilled", [False, True])
def test_sampling_reports_each_step(distilled, monkeypatch, capsys):
    monkeypatch.setattr(console, "QUIET_SECONDS", -1)
    spec, text = wan.read_spec(str(ASSETS / "toy-wan")), {"text": torch.zeros(1, 1, 1)}
    sampler = wan.Sampler(spec, standing_still)
    if distilled:
        sampler = distill.FewStepSampler(lambda sigma: standing_still, (1000, 750, 500), sampler)
    sampler(text, text, spec.latent_shape(1, 32, 32), rng.generator(0), steps=3)
    lines = [line.split(",")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["sampling: 1 of 3 steps", "sampling: 2 of 3 steps"]


@pytest.mark.parametrize("model", ["toy-wan", "toy-hunyuan", "ti2v"])
def test_a_preview_differs_from_the_fp32_decoding_by_rounding_only(model, tmp_path):
    family = hunyuan if model == "toy-hunyuan" else wan
    spec = family.read_spec(str(tiny.wan_folder(tmp_path, model) if model == "ti2v" else ASSETS / model))
    sampler = family.Sampler(spec, standing_still)
    latents = torch.randn(spec.latent_shape(5, 32, 32), generator=rng.generator(0))
    preview, exact = sampler.preview(latents).float(), sampler.decode(latents).float()
    assert 0 < (preview - exact).abs().mean() < 0.05 * exact.std()
