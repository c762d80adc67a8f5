"""Both families with quantised blocks."""

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from reeltune.common import quant
from reeltune.common.memory import offload
from reeltune.common.models import hunyuan, wan
from reeltune.common.models.config import ModelConfig
from tests import tiny, tiny_hunyuan
from tests.oracles import error, gradients, stir, stock_wan, stock_wan_velocity

PLACES = [("cpu", torch.float32), pytest.param("cuda", torch.bfloat16, marks=pytest.mark.gpu)]
KINDS = [("fp8", False), pytest.param("nvfp4", False, marks=pytest.mark.exhaustive), ("nvfp4", True)]


@pytest.fixture(scope="module")
def specs(tiny_wan, tmp_path_factory):
    folder = tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp("hunyuan"))
    return {wan: wan.read_spec(str(tiny_wan)), hunyuan: hunyuan.read_spec(str(folder))}


def build(family, spec, precision, full=False, device="cpu", dtype=torch.float32):
    model = family.build(spec, ModelConfig(full=full, rank=4, alpha=6))
    return model.configure(torch.device(device), dtype, base_precision=precision, master_weights=full)


def inputs(device="cpu"):
    generator = torch.Generator().manual_seed(1)
    latents, text, pooled = (
        torch.randn(2, *shape, generator=generator).to(device)
        for shape in ((tiny.CHANNELS, 3, 6, 10), (7, tiny.TEXT_WIDTH), (tiny_hunyuan.POOLED_WIDTH,))
    )
    conditioning = {"text": text, "text_lengths": torch.tensor([7, 7]), "pooled": pooled}
    return latents, torch.tensor([0.2, 0.9], device=device), conditioning


def step(model, device="cpu", forward=None):
    model.zero_grad()
    if not forward:
        model.seed_rounding(0)
    args = inputs(device)
    velocity = forward(model, *args) if forward else model(*args)
    F.mse_loss(velocity, args[0]).backward()
    return velocity, gradients(model)


def test_fp8_storage_equals_stock_with_rounded_weights(tiny_wan, specs):
    ours = stir(build(wan, specs[wan], "fp8").load_weights("cpu"))
    stock = stock_wan(tiny_wan, ours, 4, 6)
    for name, layer in stock.blocks.named_modules():
        if name.endswith("base_layer"):
            scale = layer.weight.abs().amax(1, keepdim=True) / 448
            layer.weight.data = (layer.weight / scale).to(torch.float8_e4m3fn).float() * scale
    for found, expected in zip(step(ours), step(stock, forward=stock_wan_velocity), strict=True):
        assert error(found, expected) < 1e-5


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize(("precision", "full"), KINDS)
@pytest.mark.parametrize("family", [wan, hunyuan], ids=["wan", "hunyuan"])
def test_near_the_exact_model_under_every_memory_plan(specs, family, precision, full, device, dtype):
    exact = step(stir(build(family, specs[family], "bf16", full).load_weights(device)), device)
    model = build(family, specs[family], precision, full, device, dtype)
    promised = {name: (p.shape, model.stored_dtype(name, p)) for name, p in model.named_parameters()}
    for part in (*model.block_list(), None):
        model.load_weights(device, part)
    assert promised == {name: (p.shape, p.dtype) for name, p in model.named_parameters()}
    assert "not quantised" not in quant.describe(model.block_list()) or (full and family is hunyuan)

    least = step(stir(model), device)
    most = {"fp8": (0.04, 0.1), "nvfp4": (0.12, 0.4)}[precision]
    for found, expected, bound in zip(least, exact, most, strict=True):
        assert 1e-4 < error(found, expected) < bound
    model.set_activation_budget(0, "lean")  # its chunks have NVFP4 scales of their own
    for found, expected, bound in zip(step(model, device), exact, most, strict=True):
        assert error(found, expected) < bound
    model.set_activation_budget(None)
    for found, expected in zip(step(model, device), least, strict=True):
        assert error(found, expected) < (1e-6 if device == "cpu" else 0.1)  # attention's backward is not repeatable


@pytest.mark.parametrize(("device", "dtype"), PLACES)
@pytest.mark.parametrize("precision", ["fp8", "nvfp4"])
def test_quantised_weights_can_be_streamed(specs, precision, device, dtype):
    resident, streamed = (build(wan, specs[wan], precision, False, device, dtype) for _ in range(2))
    offloader = offload.BlockOffloader(torch.device(device))
    offloader.load(streamed)
    offloader.stream(streamed, len(streamed.block_list()))
    expected = step(stir(resident.load_weights(device)), device)
    found = step(stir(streamed), device)
    assert torch.equal(found[0], expected[0])
    assert error(found[1], expected[1]) < (1e-6 if device == "cpu" else 0.1)


def test_the_memory_plan_counts_stored_bytes_and_rounded_copies(specs):
    estimates = {}
    for precision in ("bf16", "fp8", "nvfp4"):
        model = build(wan, specs[wan], precision, dtype=torch.bfloat16)
        estimates[precision] = model.estimate_memory((1, tiny.CHANNELS, 3, 6, 10))
        blocks = model.load_weights("cpu").block_list()
        frozen = [sum(p.nbytes for p in block.parameters() if not p.requires_grad) for block in blocks]
        assert estimates[precision].streamable == frozen
    plain, fp8, nvfp4 = estimates.values()
    assert plain.streamable[0] > fp8.streamable[0] > nvfp4.streamable[0]
    assert plain.block_activations[0] == blocks[0].activation_sizes
    assert plain.block_activations[0].scratch < fp8.block_activations[0].scratch < nvfp4.block_activations[0].scratch


@pytest.mark.parametrize("top", [448.0, 416.0, None])
def test_comfyui_fp8_files_are_not_rounded_again(tiny_wan, tmp_path, top):
    """Their scale is one for the whole tensor, or absent, so a row's largest code may be any."""
    tensors, wanted = load_file(tiny_wan / "transformer" / "diffusion_pytorch_model.safetensors"), {}
    for name, weight in list(tensors.items()):
        if name.startswith("blocks") and weight.ndim == 2:
            scale = weight.abs().max() / top if top else torch.tensor(1.0)
            tensors[name] = (weight / scale).to(torch.float8_e4m3fn)
            tensors |= {name.replace(".weight", ".scale_weight"): scale} if top else {}
            wanted[name.removesuffix(".weight")] = tensors[name].float() * scale
    save_file(tensors | {"scaled_fp8": torch.zeros(2, dtype=torch.float8_e4m3fn)}, tmp_path / "fp8.safetensors")
    model = build(wan, wan.read_spec(str(tmp_path / "fp8.safetensors"), str(tiny_wan)), "fp8").load_weights("cpu")
    for name, weight in wanted.items():
        layer = model.get_submodule(name).base_layer
        assert layer.weight.dtype == torch.float8_e4m3fn
        assert error(layer.weight.float() * layer.weight_scale[:, None], weight) < 1e-6
