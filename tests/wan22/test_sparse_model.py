"""Sparse attention inside Wan: the gate, its files, recomputation and the flags."""

import shutil

import pytest
import torch
from diffusers import WanPipeline
from safetensors.torch import load_file, save_file

from recipes import convert_lora, generate, wan_lora
from reeltune.common.attention.sparse import Sparse
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.weights import lora_files
from tests import tiny
from tests.kernels import sparse_oracle
from tests.launch.compare import checkpoints
from tests.models.test_wan_forward import inputs, step
from tests.oracles import error, stir, stock_wan_velocity

SHAPE = (5, 12, 14)  # a grid of 5x6x7: eight tiles, of eight sizes


def load(folder, device="cpu", dtype=torch.float32, **flags):
    model = wan.build(wan.read_spec(str(folder)), wan_lora.Config(rank=4, **flags))
    model.configure(torch.device(device), dtype)
    return model.load_weights(device)


def sampled(**flags):
    """What generate.py's model predicts."""
    (dit,) = generate.build_all(generate.Config("", **flags))[2].values()
    return dit.load_weights("cpu")(*inputs("t2v", shape=SHAPE)[0])


@pytest.fixture(scope="module")
def fastwan(tiny_wan, tmp_path_factory):
    """A checkpoint with trained gates, under FastWan's keys."""
    folder = shutil.copytree(tiny_wan, tmp_path_factory.mktemp("fastwan") / "model")
    file = folder / "transformer" / "diffusion_pytorch_model.safetensors"
    weights, generator = {k: v.clone() for k, v in load_file(file).items()}, torch.Generator().manual_seed(0)
    for block in range(2):
        weights[f"blocks.{block}.to_gate_compress.weight"] = torch.randn(32, 32, generator=generator)
        weights[f"blocks.{block}.to_gate_compress.bias"] = torch.randn(32, generator=generator)
    save_file(weights, file)
    return folder


@pytest.fixture(scope="module")
def sparse_run(train, tiny_wan, tmp_path_factory):
    clips = tiny.clip_folder(tmp_path_factory.mktemp("clips"), count=1, frames=17, size=80)
    flags = "--frames 17 --height 80 --width 80 --sparsity 0.75 --sparsity-ramp 3 --steps 4 --save-every 1"
    return train(tiny_wan, clips, f"{flags} --keep-checkpoints 0 --lora-targets to_v", recipe=wan_lora)


@pytest.mark.parametrize("full", [False, True])
def test_sparsity_0_with_a_zero_gate_is_the_dense_model(tiny_wan, full):
    args, target = inputs("t2v", shape=SHAPE)
    dense, sparse = load(tiny_wan, full=full), load(tiny_wan, full=full, sparsity=0.0)
    expected, expected_gradients = step(dense, lambda: dense(*args), target)
    found, found_gradients = step(sparse, lambda: sparse(*args), target)
    assert error(found, expected) < 1e-6
    assert error({name: found_gradients[name] for name in expected_gradients}, expected_gradients) < 1e-5
    gates = [found_gradients[name] for name in found_gradients.keys() - expected_gradients.keys() if "_A" not in name]
    assert len(gates) == (4 if full else 2) and all(gradient.any() for gradient in gates)
    assert error(sparse(*args, attention=Sparse(0.75)), expected) > 1e-3


def test_fastwan_gates_load_and_act_as_the_paper_says(fastwan, tiny_wan, monkeypatch):
    """The oracle is stock diffusers, with the operator's definition in place of its self-attention."""
    from diffusers.models.transformers import transformer_wan

    stock, gates = WanPipeline.from_pretrained(tiny_wan).transformer, []
    weights = load_file(fastwan / "transformer" / "diffusion_pytorch_model.safetensors")
    for number, block in enumerate(stock.blocks):
        weight, bias = (weights[f"blocks.{number}.to_gate_compress.{leaf}"] for leaf in ("weight", "bias"))
        block.attn1.register_forward_pre_hook(lambda _, args, w=weight, b=bias: gates.append(args[0] @ w.T + b))
    dense = transformer_wan.dispatch_attention_fn

    def attention(q, k, v, **options):
        if not gates:
            return dense(q, k, v, **options)
        return sparse_oracle.video_sparse_attention(q, k, v, gates.pop().view_as(q), (5, 6, 7), kept=2)

    monkeypatch.setattr(transformer_wan, "dispatch_attention_fn", attention)
    expected = stock_wan_velocity(stock, *inputs("t2v", shape=SHAPE)[0])
    assert error(sampled(model=str(fastwan), sparsity=0.75), expected) < 1e-5


def test_a_dense_call_leaves_the_gate_out(fastwan, tiny_wan):
    args, model = inputs("t2v", shape=SHAPE)[0], load(fastwan, sparsity=0.75)
    assert torch.equal(model(*args, attention=model.dense(torch.device("cpu"))), load(tiny_wan)(*args))


@pytest.mark.parametrize(
    ("device", "dtype", "head_size"),
    [("cpu", torch.float32, 16), pytest.param("cuda", torch.bfloat16, 128, marks=pytest.mark.gpu)],
)
def test_every_memory_plan_gives_the_same_gradients(tmp_path, monkeypatch, device, dtype, head_size):
    model = stir(load(tiny.wan_folder(tmp_path, attention_head_dim=head_size), device, dtype, sparsity=0.75))
    args, target = inputs("t2v", device, SHAPE)
    calls, operator = [], Sparse.__call__
    monkeypatch.setattr(Sparse, "__call__", lambda *args, grid: calls.append(grid) or operator(*args, grid=grid))
    results, row = {}, 2 * 210 * 2 * head_size * dtype.itemsize
    for budget in (None, *range(0, 80 * row, 2 * row)):
        model.set_activation_budget(budget)
        if (plan := tuple(policy.saved for policy in model.checkpoint_policies(2 * 210))) not in results:
            calls.clear()
            model.zero_grad()
            results[plan] = step(model, lambda: model(*args), target)[1]
            assert len(calls) == sum(1 if saved is None or "attention" in saved else 2 for saved in plan)
    assert len(results) > 5
    limit = 1e-6 if dtype == torch.float32 else 1e-2
    assert all(error(result, results[None, None]) < limit for result in results.values())


def test_the_ramp_and_the_need_for_our_sampler_are_in_each_export(sparse_run):
    notes = [lora_files.read_metadata(checkpoint) for checkpoint in checkpoints(sparse_run)]
    assert [note["sparsity"] for note in notes] == [0.25, 0.5, 0.75, 0.75]
    assert all("generate.py" in note["note"] for note in notes)


def test_the_gate_is_saved_with_the_adapter(sparse_run, tiny_wan, tmp_path):
    trained = load(tiny_wan, sparsity=0.75, lora_targets=("to_v",), alpha=8)
    for path in (checkpoints(sparse_run)[-1] / "state").glob("*.safetensors"):
        for key, values in load_file(path).items():
            if key.endswith("/weight@0"):
                trained.get_parameter(key.split("/")[1]).data.view(-1).copy_(values)
    expected = trained(*inputs("t2v", shape=SHAPE)[0])
    convert_lora.main(convert_lora.Config(sparse_run, tmp_path / "merged", "merged", str(tiny_wan)))
    assert error(sampled(run=sparse_run), expected) < 1e-5
    assert error(sampled(model=str(tiny_wan), lora=(sparse_run / "lora" / "comfyui.safetensors",)), expected) < 1e-5
    assert error(sampled(model=str(tmp_path / "merged")), expected) < 1e-5
    for block in trained.blocks:
        block.to_gate_compress.lora_B["default"].weight.data.zero_()
    assert error(trained(*inputs("t2v", shape=SHAPE)[0]), expected) > 1e-4


def test_mistakes(tiny_wan, fastwan, sparse_run):
    for folder, flags in [
        (tiny_wan, {"sparsity": 1.0}),
        (tiny_wan, {"sparsity": float("nan")}),
        (tiny_wan, {"sparsity_ramp": 10}),
        (tiny_wan, {"sparsity": 0.5, "sparsity_ramp": -1}),
        (tiny_wan, {"init_lora": sparse_run}),
        (fastwan, {}),
    ]:
        with pytest.raises(UserError, match="--sparsity"):
            load(folder, **flags)
    with pytest.raises(UserError, match="--sparsity"):
        sampled(model=str(fastwan))
