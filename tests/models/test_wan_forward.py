"""Our Wan forward and backward against stock diffusers and peft."""

import pytest
import torch
import torch.nn.functional as F

from reeltune.common import attention
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from tests import tiny
from tests.oracles import error, gradients, stir, stock_wan, stock_wan_velocity


def inputs(variant, device="cpu", shape=(3, 6, 10), text_tokens=7):
    generator = torch.Generator().manual_seed(1)

    def normal(*size):
        return torch.randn(2, *size, generator=generator).to(device)

    conditioning = {"text": normal(text_tokens, tiny.TEXT_WIDTH)}
    conditioning["text"][0, 3:] = 0
    if variant in ("i2v", "moe-i2v"):
        conditioning["condition"] = normal(tiny.CHANNELS + 4, *shape)
    if variant == "i2v":
        conditioning["image_embeds"] = normal(5, 8)
    if variant == "ti2v":
        conditioning["first_frame"] = normal(tiny.CHANNELS, 1, *shape[1:])
    sigma = torch.tensor([0.2137, 0.9031], device=device)
    return (normal(tiny.CHANNELS, *shape), sigma, conditioning), normal(tiny.CHANNELS, *shape)


def load(folder, device="cpu", dtype=torch.float32, **flags):
    model = wan.build(wan.read_spec(str(folder)), ModelConfig(**{"rank": 4, "alpha": 6, **flags}))
    model.configure(torch.device(device), dtype)
    return stir(model.load_weights(device))


def step(model, forward, target):
    velocity = forward()
    F.mse_loss(velocity, target).backward()
    return velocity, gradients(model)


@pytest.mark.parametrize(
    "variant, full",
    [("t2v", False), ("t2v", True), ("i2v", True), ("ti2v", False), ("moe-i2v", False)]
    + [
        pytest.param(*case, marks=pytest.mark.exhaustive)
        for case in [("i2v", False), ("ti2v", True), ("moe-i2v", True)]
    ],
)
def test_output_and_gradients_equal_stock(wan_folders, variant, full):
    ours = load(wan_folders(variant), full=full)
    stock = stock_wan(wan_folders(variant), ours, None if full else 4, 6)
    args, target = inputs(variant)
    found, found_gradients = step(ours, lambda: ours(*args), target)
    expected, expected_gradients = step(stock, lambda: stock_wan_velocity(stock, *args), target)
    assert error(found, expected) < 1e-5
    assert error(found_gradients, expected_gradients) < 1e-5
    largest = max(gradient.norm() for gradient in expected_gradients.values())
    for name, gradient in expected_gradients.items():  # small tensors hide in the whole vector
        assert (found_gradients[name] - gradient).norm() < 1e-3 * gradient.norm() + 1e-7 * largest, name
    assert all(parameter.grad is None for parameter in ours.parameters() if not parameter.requires_grad)


@pytest.mark.parametrize("text_tokens", [4, 511, 512])
def test_each_frame_has_its_own_noise_level_at_any_caption_length(tiny_wan, text_tokens):
    ours = load(tiny_wan)
    (latents, _, conditioning), _ = inputs("t2v", text_tokens=text_tokens)
    sigma = torch.tensor([[0.0, 0.3, 1.0], [0.9, 0.5, 0.1]])
    expected = stock_wan_velocity(stock_wan(tiny_wan, ours, 4, 6), latents, sigma, conditioning)
    assert error(ours(latents, sigma, conditioning), expected) < 1e-5


@pytest.mark.parametrize("full", [False, True])
def test_every_memory_plan_gives_the_same_gradients_and_attends_once(wan_folders, full):
    args, target = inputs("i2v")
    results, plans = [], set()
    model = load(wan_folders("i2v"), full=full)
    for budget in (None, *range(0, 800_000, 25_000)):
        model.zero_grad()
        model.set_activation_budget(budget)
        if (plan := tuple(model.checkpoint_policies(2 * 45))) in plans:
            continue
        plans.add(plan)
        calls = []

        def counted(q, k, v, grid, calls=calls):
            calls.append(grid)
            return attention.Dense()(q, k, v)

        results.append(step(model, lambda counted=counted: model(*args, attention=counted), target)[1])
        assert calls == [(3, 3, 5)] * 2
    assert len(plans) > 5
    assert all(error(result, results[0]) < 1e-6 for result in results)


def test_adapters_chosen_by_the_call_hold_through_recomputation(tiny_wan):
    spec, cfg = wan.read_spec(str(tiny_wan)), ModelConfig(rank=4)
    both = stir(lora.make_trainable(wan.build(spec, cfg), cfg, "other").load_weights("cpu"))
    alone = wan.build(spec, cfg).load_weights("cpu")
    alone.load_state_dict({name: value for name, value in both.state_dict().items() if ".other." not in name})
    args, target = inputs("t2v")
    velocity = both(*args, adapters=("default",))
    with torch.no_grad():
        assert error(both(*args, adapters=("other",)), velocity) > 1e-3
    F.mse_loss(velocity, target).backward()
    expected = step(alone, lambda: alone(*args), target)[1]
    assert error({name: grad for name, grad in gradients(both).items() if grad is not None}, expected) < 1e-6


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "sdpa"])
@pytest.mark.parametrize("variant, full", [("t2v", False), ("t2v", True), ("i2v", False), ("ti2v", False)])
def test_bf16_error_is_no_worse_than_stock(tmp_path, monkeypatch, variant, full, backend):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    folder = tiny.wan_folder(
        tmp_path, variant, num_attention_heads=3, attention_head_dim=128, ffn_dim=1024, num_layers=4
    )
    ours = load(folder, "cuda", torch.bfloat16, full=full, attention=backend)
    args, target = inputs(variant, "cuda", (5, 14, 18))
    exact = stock_wan(folder, ours, None if full else 4, 6)
    stock = stock_wan(folder, ours, None if full else 4, 6, torch.bfloat16)

    def autocast():
        with torch.autocast("cuda", torch.bfloat16):
            return stock_wan_velocity(stock, *args)

    truth = step(exact, lambda: stock_wan_velocity(exact, *args), target)
    theirs = [error(*pair) for pair in zip(step(stock, autocast, target), truth, strict=True)]
    found = [error(*pair) for pair in zip(step(ours, lambda: ours(*args), target), truth, strict=True)]
    print(f"bf16 error of output and gradients: ours {found}, stock {theirs}")
    assert found[0] <= theirs[0] and found[1] <= theirs[1]
