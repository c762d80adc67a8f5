"""Our LTX-2 forward and backward pass against stock diffusers and peft, for each version's config."""

import pytest
import torch
from diffusers import LTX2Pipeline

from reeltune.common.errors import UserError
from reeltune.common.models import ltx2
from reeltune.common.models.config import ModelConfig
from tests.ltx2 import models
from tests.ltx2.models import slow
from tests.oracles import error, gradients, stir

CPU = torch.device("cpu")
versions = pytest.mark.parametrize("version", ["2", "2.3", "2.5"])


def load(folder, device=CPU, dtype=torch.float32, precision="bf16", **flags):
    model = ltx2.build(ltx2.read_spec(str(folder)), ModelConfig(rank=4, alpha=8, **flags))
    return stir(model.configure(device, dtype, base_precision=precision).load_weights("cpu")).to(device)


def inputs(model, given=False, device=CPU):
    generator = torch.Generator().manual_seed(1)
    widths = (16, 16) if model.config.use_prompt_embeddings else (48, 24)
    shapes = (2, 4, 3, 2, 3), (2, 7, 4), (2, 8, widths[0]), (2, 8, widths[1])
    latents, audio, text, audio_text = (torch.randn(shape, generator=generator).to(device) for shape in shapes)
    sigma = torch.tensor([[0, 0.3, 0.3], [0.8, 0.8, 0.8]] if given else [0.3, 0.8], device=device)
    sound = {"audio": audio, "audio_sigma": torch.tensor([0.9, 0.1], device=device)}
    return latents, sigma, {"text": text, "audio_text": audio_text} | sound


def stock_velocities(stock, latents, sigma, conditioning, **options):
    """Call diffusers' transformer as its pipelines do."""
    audio, audio_sigma = conditioning["audio"], conditioning["audio_sigma"]
    level = sigma if sigma.ndim == 1 else sigma[:, -1]
    timestep = sigma if sigma.ndim == 1 else sigma.repeat_interleave(latents[0, 0, 0].numel(), 1)
    frames, height, width = latents.shape[2:]
    tensors = LTX2Pipeline._pack_latents(latents), audio, conditioning["text"], conditioning["audio_text"]
    video, audio = stock(
        *(x.to(stock.dtype) for x in tensors),
        *(1000 * x for x in (timestep, audio_sigma, level, audio_sigma)),
        **{"num_frames": frames, "height": height, "width": width, "audio_num_frames": audio.shape[1]},
        fps=models.FPS,
        use_cross_timestep=stock.config.cross_attn_mod,
        return_dict=False,
        **options,
    )
    return LTX2Pipeline._unpack_latents(video, frames, height, width).float(), audio.float()


def backward(model, velocities):
    model.zero_grad()
    sum((x - 1).square().mean() for x in velocities).backward()
    return {name: grad for name, grad in gradients(model).items() if grad is not None}


@versions
@pytest.mark.parametrize("given, full", [slow(False, False), (True, False), slow(True, True)])
def test_outputs_and_gradients_equal_stock(folders, version, given, full):
    ours = load(folders(version), full=full)
    stock = models.stock_transformer(folders(version), ours, *(() if full else (4, 8)))
    arguments = inputs(ours, given)
    found, expected = ours(*arguments), stock_velocities(stock, *arguments)
    assert max(map(error, found, expected)) < 1e-5
    found, expected = backward(ours, found), backward(stock, expected)
    assert error(found, expected) < 1e-5
    assert max(error(found[name], expected[name]) for name in expected) < 1e-3


def test_a_silent_clip_runs_the_video_alone(folders):
    ours = load(folders("2.3"))
    stock = models.stock_transformer(folders("2.3"), ours, 4, 8)
    arguments = inputs(ours)
    found = ours(*arguments[:2], {"text": arguments[2]["text"]})
    expected, _ = stock_velocities(stock, *arguments, isolate_modalities=True)
    assert error(found, expected) < 1e-5
    found = backward(ours, [found])
    assert error(found, backward(stock, [expected])) < 1e-5
    assert not any("audio" in name for name in found)


def test_the_pass_of_spatio_temporal_guidance_equals_stock(folders):
    ours = load(folders("2.3"))
    stock = models.stock_transformer(folders("2.3"), ours, 4, 8)
    arguments = inputs(ours)
    expected = stock_velocities(stock, *arguments, spatio_temporal_guidance_blocks=[1])
    assert max(map(error, ours(*arguments, skip_attention=(1,)), expected)) < 1e-5


@pytest.mark.parametrize("budget, mode", [slow(0, "recompute"), slow(400_000, "keep"), slow(0, "offload"), (0, "lean")])
def test_memory_plans_change_no_gradient(tmp_path_factory, budget, mode):
    folder = tmp_path_factory.getbasetemp() / "ltx2-deep"
    ours = load(folder if folder.exists() else models.pipeline_folder(folder, num_layers=3))
    arguments = inputs(ours, given=True)
    ours.set_activation_budget(None)
    expected = backward(ours, ours(*arguments))
    ours.set_activation_budget(budget, mode)
    assert error(backward(ours, ours(*arguments)), expected) < 1e-5


@pytest.mark.exhaustive
def test_fp8_stays_near_and_features_are_the_blocks_outputs(folders):
    exact, rounded = load(folders("2.5")), load(folders("2.5"), precision="fp8")
    stock, seen = models.stock_transformer(folders("2.5"), exact, 4, 8), []
    stock.transformer_blocks[0].register_forward_hook(lambda _block, _inputs, outputs: seen.append(outputs[0]))
    arguments = inputs(exact)
    stock_velocities(stock, *arguments)
    expected, (features,) = exact(*arguments, features=(0,))
    assert error(features, seen[0]) < 1e-5
    found = rounded(*arguments)
    assert 1e-4 < error(found[0], expected[0]) < 0.1
    assert error(backward(rounded, found), backward(exact, expected)) < 0.2


@pytest.mark.parametrize("frames", [1, 16])
def test_the_planner_counts_the_tokens_that_a_pass_does(folders, monkeypatch, frames):
    ours, counted = load(folders("2.3")), []
    policies = ours.checkpoint_policies
    monkeypatch.setattr(ours, "checkpoint_policies", lambda n, *rest: counted.append(n) or policies(n, *rest))
    shapes = {"text": (1024, 48), "audio_text": (1024, 24), "audio": ours.spec.audio_shape(frames), "audio_sigma": ()}
    latents = torch.ones(2, 4, frames, 2, 3)
    with torch.no_grad():
        ours(latents, torch.ones(2), {name: torch.ones(2, *shape) for name, shape in shapes.items()})
    assert [ours.estimate_memory(latents.shape).token_bytes] == [4 * tokens for tokens in counted]


def test_a_config_that_no_release_has_is_refused(tmp_path):
    with pytest.raises(UserError, match="rope_type='interleaved'"):
        ltx2.read_spec(str(models.pipeline_folder(tmp_path, rope_type="interleaved")))


@pytest.mark.gpu
@versions
def test_bf16_is_no_further_from_fp32_than_twice_stock(folders, version):
    cuda = torch.device("cuda")
    ours = load(folders(version), cuda, torch.bfloat16)
    stock = models.stock_transformer(folders(version), ours, 4, 8)
    arguments = inputs(ours, given=True, device=cuda)

    def results(model, velocities):
        return *velocities, backward(model, velocities)

    exact = results(stock, stock_velocities(stock, *arguments))
    rounded = models.stock_transformer(folders(version), ours, 4, 8).bfloat16()
    plain = results(rounded, stock_velocities(rounded, *arguments))
    for found, reference, expected in zip(results(ours, ours(*arguments)), plain, exact, strict=True):
        assert error(found, expected) < 2 * error(reference, expected)
