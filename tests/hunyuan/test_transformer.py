"""Our HunyuanVideo forward against stock diffusers and peft."""

import copy
from dataclasses import replace

import pytest
import torch
from diffusers import HunyuanVideoTransformer3DModel
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig
from torch.utils._python_dispatch import TorchDispatchMode

from reeltune.common.models import hunyuan
from reeltune.common.models.config import ModelConfig
from tests import tiny, tiny_hunyuan
from tests.oracles import error

EVERY_KIND = ("to_q", "to_v", "add_k_proj", "to_add_out", "proj_mlp", "proj_out", "net.2", "linear", "linear_1")


def pair(folder, full=False, targets=None, device="cpu", dtype=torch.float32):
    """Ours and stock, with the same weights and a LoRA that does something."""
    ours = hunyuan.build(hunyuan.read_spec(str(folder)), ModelConfig(full=full, rank=4, alpha=6, lora_targets=targets))
    ours.configure(torch.device(device), dtype)
    ours.load_weights(device)
    stock = HunyuanVideoTransformer3DModel.from_pretrained(folder / "transformer").to(device)
    if not full:
        stock.add_adapter(LoraConfig(r=4, lora_alpha=6, target_modules=list(targets or ours.lora_targets)))
        torch.manual_seed(0)
        for name, parameter in ours.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
        stock.load_state_dict(ours.state_dict())
    return ours, stock


def inputs(lengths, size=(3, 6, 10), device="cpu"):
    torch.manual_seed(1)
    batch, lengths = len(lengths), torch.tensor(lengths)
    mask = torch.arange(256) < lengths[:, None]
    tensors = {
        "latents": torch.randn(batch, tiny.CHANNELS, *size),
        "sigma": torch.rand(batch),
        "text": torch.randn(batch, 256, tiny.TEXT_WIDTH),  # stock's padding is not zero either
        "mask": mask.long(),
        "pooled": torch.randn(batch, tiny_hunyuan.POOLED_WIDTH),
        "guidance": 1 + 5 * torch.rand(batch),
    }
    return {name: tensor.to(device) for name, tensor in tensors.items()} | {"text_lengths": lengths}


def run_ours(model, x):
    return model(x["latents"], x["sigma"], {name: x[name] for name in ("text", "text_lengths", "pooled", "guidance")})


def run_stock(model, x):
    return model(x["latents"], 1000 * x["sigma"], x["text"], x["mask"], x["pooled"], 1000 * x["guidance"]).sample


def output_and_gradients(run, model, x):
    model.zero_grad()
    output = run(model, x).float()
    (output - x["latents"]).square().mean().backward()
    return output.detach(), {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def flat(gradients, like):
    return torch.cat([gradients[name].float().flatten() for name in like])


@pytest.mark.parametrize("budget", [0, pytest.param(12 * 2**20, marks=pytest.mark.exhaustive), None])
@pytest.mark.parametrize("options", [{}, {"targets": EVERY_KIND}, {"full": True}], ids=["lora", "every-kind", "full"])
def test_output_and_gradients_equal_stock_with_captions_of_1_and_200_tokens(folder, options, budget):
    ours, stock = pair(folder, **options)
    ours.set_activation_budget(budget)
    x = inputs([200, 1, 200, 7])
    output, gradients = output_and_gradients(run_ours, ours, x)
    expected, expected_gradients = output_and_gradients(run_stock, stock, x)
    assert error(output, expected) < 1e-5
    assert gradients.keys() == expected_gradients.keys()
    scale = flat(expected_gradients, gradients).norm()
    for name, gradient in expected_gradients.items():  # some, such as a key's bias, are zero but for rounding
        assert (gradients[name] - gradient).norm() <= 1e-4 * gradient.norm() + 1e-7 * scale, name


@pytest.fixture(scope="module")
def lora_pair(folder):
    return pair(folder)


@settings(max_examples=6)
@given(st.lists(st.integers(1, 256), min_size=1, max_size=3), st.tuples(*[st.integers(1, 3)] * 3))
def test_any_captions_and_size_equal_stock(lora_pair, lengths, grid):
    x = inputs(lengths, (grid[0], 2 * grid[1], 2 * grid[2]))
    with torch.no_grad():
        assert error(run_ours(lora_pair[0], x), run_stock(lora_pair[1], x)) < 1e-5


def test_joint_attention_runs_once_and_without_a_mask(lora_pair):
    calls = []

    class Spy(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            if "scaled_dot_product" in function.__name__ and "backward" not in function.__name__:
                calls.append((args[1].shape[2], (kwargs or {}).get("attn_mask")))
            return function(*args, **kwargs or {})

    with Spy():
        output_and_gradients(run_ours, lora_pair[0], inputs([9, 1]))
    assert calls == [(45 + 1, None), (45 + 9, None)] * len(lora_pair[0].block_list())


def test_default_targets_at_full_size(folder):
    spec = replace(hunyuan.read_spec(str(folder)), config={}, hub_id="no/weights")  # the class's defaults are full size
    parameters = list(hunyuan.build(spec, ModelConfig()).parameters())
    assert sum(p.numel() for p in parameters if p.requires_grad) == 40_894_464
    assert sum(p.numel() for p in parameters if not p.requires_grad) == 12_821_012_544


@pytest.mark.gpu
@pytest.mark.parametrize("lengths", [[60], [200, 1]])
@pytest.mark.parametrize("full", [False, True])
def test_bf16_error_on_a_gpu_is_within_twice_stocks(tmp_path, lengths, full):
    config = {"num_attention_heads": 3, "attention_head_dim": 128, "rope_axes_dim": (16, 56, 56), "num_layers": 2}
    folder = tiny_hunyuan.hunyuan_folder(tmp_path, **config)
    ours, exact = pair(folder, full=full, device="cuda", dtype=torch.bfloat16)
    stock = copy.deepcopy(exact)
    for parameter in stock.parameters():
        parameter.data = parameter.data if parameter.requires_grad else parameter.data.bfloat16()
    x = inputs(lengths, (5, 14, 18), "cuda")

    expected, expected_gradients = output_and_gradients(run_stock, exact, x)
    errors = []
    for run, model in ((run_ours, ours), (torch.autocast("cuda", torch.bfloat16)(run_stock), stock)):
        output, gradients = output_and_gradients(run, model, x)
        errors.append((error(output, expected), error(flat(gradients, gradients), flat(expected_gradients, gradients))))
    print("output and gradient error, ours and stock:", errors)
    assert errors[0][0] <= 2 * errors[1][0] and errors[0][1] <= 2 * errors[1][1]
