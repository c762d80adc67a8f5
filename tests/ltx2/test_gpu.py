"""LTX-2 in bf16 under each memory plan, with an fp8 base, a sampled backward pass and --verify.

All tests share one model and one clip size, since each new shape compiles kernels and plans attention. On a CPU they
run the kernels' references.
"""

import re
from typing import NamedTuple

import av
import pytest
import torch

from recipes import ltx2_lora
from reeltune.common.memory import offload
from reeltune.common.models import ltx2
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import cli
from tests.launch.compare import metrics
from tests.ltx2 import models
from tests.ltx2.test_transformer import backward, stock_velocities
from tests.oracles import error, stir

SIDE, LATENTS, AUDIO, TEXT = 208, (1, 4, 3, 13, 13), (1, 14, 4), (1, models.TEXT_TOKENS, 192)


@pytest.fixture(scope="module", params=[models.slow("cpu"), pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its heads are large enough for the sampled backward's kernels, and its blocks enough to offload and stream."""
    return models.pipeline_folder(tmp_path_factory.mktemp("wide") / "model", head_sizes=(64, 64), num_layers=4)


def load(folder, device, precision="bf16", streamed=0):
    model = ltx2.build(ltx2.read_spec(str(folder)), ModelConfig(rank=4, alpha=8))
    offloader = offload.BlockOffloader(device)
    offloader.load(model.configure(device, torch.bfloat16, base_precision=precision))
    offloader.stream(model, streamed)
    return stir(model)


def results(model, velocities):
    """The video's velocity, the audio's, and the LoRA's gradients."""
    return *(x.detach() for x in velocities), backward(model, velocities)


class Oracle(NamedTuple):
    """Inputs, stock diffusers' results for them in fp32, and its own errors in bf16."""

    inputs: tuple
    exact: tuple
    rounding: list[float]

    def multiples(self, found):
        """Each result's error, as a multiple of stock's in bf16."""
        return [error(*pair) / rounding for *pair, rounding in zip(found, self.exact, self.rounding, strict=True)]


@pytest.fixture(scope="module")
def oracle(folder, device):
    generator = torch.Generator().manual_seed(0)
    latents, audio, text, audio_text = (
        torch.randn(shape, generator=generator).to(device) for shape in (LATENTS, AUDIO, TEXT, TEXT)
    )
    sigma, audio_sigma = torch.tensor([[0, 0.7, 0.7]], device=device), torch.tensor([0.4], device=device)
    inputs = latents, sigma, {"text": text, "audio_text": audio_text, "audio": audio, "audio_sigma": audio_sigma}
    ours = load(folder, device)
    stocks = (models.stock_transformer(folder, ours, 4, 8).to(dtype) for dtype in (torch.float32, torch.bfloat16))
    exact, rounded = (results(stock, stock_velocities(stock, *inputs)) for stock in stocks)
    return Oracle(inputs, exact, list(map(error, rounded, exact)))


@pytest.mark.parametrize("precision, limit", [("bf16", 2), ("fp8", 32)])  # fp8 rounds 16 times as coarsely
@pytest.mark.parametrize(
    "mode, budget, streamed",
    [("keep", None, 0), ("recompute", 0, 0), ("offload", 0, 0), ("stream", 0, 3), ("lean", 0, 4)],
)
def test_every_memory_plan_is_as_near_to_stock_as_rounding_allows(
    folder, device, oracle, mode, budget, streamed, precision, limit
):
    ours = load(folder, device, precision, streamed)
    ours.set_activation_budget(budget, mode)
    for _ in range(2):  # the second step reuses the host's buffers
        assert max(oracle.multiples(results(ours, ours(*oracle.inputs)))) < limit


def test_sampled_gradients_average_to_those_of_stock(folder, device, oracle, monkeypatch):
    if device.type == "cuda":
        monkeypatch.setattr("reeltune.kernels.sampled_backward.gradients_reference", None)
    ours, draws = load(folder, device, streamed=3), []
    ours.set_activation_budget(0, "stream")
    expected = {name: x for name, x in oracle.exact[2].items() if re.search(r"\.attn1\.to_[qk]", name)}
    for step in range(16):
        with ours.sampled_backward.micro_batch(0.25, (step,)):
            found = results(ours, ours(*oracle.inputs))
        assert max(oracle.multiples(found)[:2]) < 2
        draws.append(found[2])
    mean = {name: torch.stack([draw[name] for draw in draws]).mean(0) for name in expected}
    single = min(error({name: draw[name] for name in expected}, expected) for draw in draws)
    print(f"one draw is off by at least {single:.3f}, and their mean by {error(mean, expected):.3f}")
    assert error(mean, expected) < single / 2


def test_the_recipe_verifies_trains_and_samples_with_all_savings_on(folder, device, tmp_path, capsys):
    clips = models.clip_folder(tmp_path / "clips", count=2, size=SIDE)  # one is silent
    common = f"--model {folder} --data {clips} --cache {tmp_path / 'cache'} --height {SIDE} --width {SIDE} --rank 4"
    common += " --precision bf16 --start-image --verify --steps 2 --eval-every 0"

    def train(name, flags):
        ltx2_lora.main(cli.parse(ltx2_lora.Config, f"{common} --output {tmp_path / name} {flags}".split()))
        said = capsys.readouterr().out
        assert f"1 x {'CPU' if device.type == 'cpu' else torch.cuda.get_device_name()}" in said
        assert "Verified on 507 tokens" in said and "not compared" not in said
        return metrics(tmp_path / name), said

    plain, _ = train("plain", "--sample-every 0")
    lean, said = train("lean", "--sample-every 2 --memory-plan stream --base-precision fp8 --attention-backward 0.25")
    assert "4 of 4 blocks streamed" in said and "in fp8" in said
    assert sorted("audio_loss" in line for line in lean) == [False, True]
    for found, expected in zip(lean, plain, strict=True):
        assert found["attention_share"] == 0.25 and found["loss"] == pytest.approx(expected["loss"], rel=0.05)
        assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.25)
    with av.open(tmp_path / "lean" / "samples" / "step-000002" / "00.mp4") as file:
        assert (file.streams.video[0].frames, file.streams.audio[0].rate) == (9, 48000)
