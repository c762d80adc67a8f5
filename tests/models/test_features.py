"""Hidden features against hooks on stock diffusers' blocks, and what becomes of a user's own hooks and modules."""

import os
from datetime import timedelta
from functools import partial

import pytest
import torch
import torch.distributed as dist
from diffusers import WanTransformer3DModel
from torch import nn

from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.errors import UserError
from reeltune.common.memory import checkpointing, offload
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.transformer import Transformer
from tests import tiny, tiny_control, tiny_hunyuan
from tests.hunyuan import test_transformer as hunyuan_tests
from tests.launch.harness import forking
from tests.models.test_wan_forward import inputs, load
from tests.oracles import error, gradients, stock_wan, stock_wan_velocity

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
PLANS = [
    pytest.param(("keep", None, 0), id="keep"),
    pytest.param(("recompute", 0, 0), id="recompute", marks=pytest.mark.exhaustive),
    pytest.param(("offload", 0, 0), id="offload", marks=pytest.mark.exhaustive),
    pytest.param(("stream", 0, 5), id="stream"),
    pytest.param(("lean", 0, 3), id="lean"),
]
"""The memory mode, the activation budget, and how many blocks are streamed."""
FEATURES = (2, 0, 4, 1)


@pytest.fixture(scope="module")
def deep_wan(tmp_path_factory):
    return tiny.wan_folder(tmp_path_factory.mktemp("wan"), num_layers=5)


@pytest.fixture(scope="module")
def deep_hunyuan(tmp_path_factory):
    return tiny_hunyuan.hunyuan_folder(tmp_path_factory.mktemp("hunyuan"), num_layers=2, num_single_layers=3)


def planned(model, device, mode, budget, streamed):
    offloader = offload.BlockOffloader(torch.device(device))
    offloader.load(model)
    offloader.stream(model, streamed)
    model.set_activation_budget(budget, mode)
    return model


def through_hooks(blocks, indices, forward):
    """The result of `forward`, and the video tokens that forward hooks on these blocks see."""
    seen = {}

    def record(index, block, args, output):
        seen[index] = output if isinstance(output, torch.Tensor) else output[0]

    handles = [blocks[index].register_forward_hook(partial(record, index)) for index in indices]
    velocity = forward()
    for handle in handles:
        handle.remove()
    return velocity, [seen[index] for index in indices]


def results(model, velocity, features, with_velocity=True):
    """The outputs, and the gradients of a loss that weighs every feature, sample and token differently."""
    outputs = {f"feature {n}": x for n, x in enumerate(features)} | ({"velocity": velocity} if with_velocity else {})
    generator = torch.Generator().manual_seed(2)
    sum((x * torch.randn(x.shape, generator=generator).to(x.device)).mean() for x in outputs.values()).backward()
    return outputs, {name: grad for name, grad in gradients(model).items() if grad is not None}


def assert_close(found, expected):
    assert all(error(found[0][name], output) < 1e-5 for name, output in expected[0].items())
    assert error(found[1], expected[1]) < 1e-5


@pytest.fixture(autouse=True)
def exact_convolutions(monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("plan", PLANS)
def test_wan_features_equal_hooks_on_stock_blocks(deep_wan, device, plan):
    ours, (args, _) = load(deep_wan, device), inputs("t2v", device)
    stock = stock_wan(deep_wan, ours, 4, 6)
    planned(ours, device, *plan)
    for indices, with_velocity in ((FEATURES, True), ((1,), False)):
        ours.zero_grad(), stock.zero_grad()
        expected = through_hooks(stock.blocks, indices, lambda: stock_wan_velocity(stock, *args))
        found = ours(*args, features=indices)
        assert found[1][0].shape == (2, 45, ours.hidden_size)
        assert_close(results(ours, *found, with_velocity), results(stock, *expected, with_velocity))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("plan", PLANS)
def test_hunyuan_features_equal_hooks_on_stock_blocks(deep_hunyuan, device, plan):
    ours, stock = hunyuan_tests.pair(deep_hunyuan, device=device)
    x = hunyuan_tests.inputs([9, 1, 5], device=device)  # the model sorts a batch by these lengths
    blocks = [*stock.transformer_blocks, *stock.single_transformer_blocks]
    expected = through_hooks(blocks, FEATURES, lambda: hunyuan_tests.run_stock(stock, x))
    found = hunyuan_tests.run_ours(partial(planned(ours, device, *plan), features=FEATURES), x)
    assert_close(results(ours, *found), results(stock, *expected))


def compare_on_one_rank(rank, wan_folder, hunyuan_folder, store):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), 2, rank)
    wan_args, hunyuan_args = inputs("t2v")[0], hunyuan_tests.inputs([9, 1])
    for model, forward in (
        (load(wan_folder), lambda model: model(*wan_args)),
        (hunyuan_tests.pair(hunyuan_folder)[0], lambda model: hunyuan_tests.run_ours(model, hunyuan_args)),
    ):
        expected = results(model, *forward(partial(model, features=FEATURES)))
        model.zero_grad()
        model.configure(torch.device("cpu"), torch.float32, sequence=SequenceGroup(2, rank, dist.group.WORLD))
        model.set_activation_budget(0, "offload")
        found = results(model, *forward(partial(model, features=FEATURES)))
        for grad in found[1].values():  # as every backend averages them
            dist.all_reduce(grad.div_(2))
        assert_close(found, expected)
    dist.barrier()


def test_two_ranks_that_share_45_tokens_equal_one(deep_wan, deep_hunyuan, tmp_path):
    paths = deep_wan, deep_hunyuan, tmp_path / "store"
    ranks = [forking().Process(target=compare_on_one_rank, args=(rank, *paths)) for rank in range(2)]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(200)
        process.kill()
    assert [process.exitcode for process in ranks] == [0, 0]


def test_features_leave_out_the_reference_frame(tmp_path):
    folder = tiny_control.control_folder(tmp_path)
    model = wan.build(wan.read_spec(str(folder), str(folder / "base")), ModelConfig(rank=4)).load_weights("cpu")
    (latents, sigma, conditioning), _ = inputs("t2v")
    conditioning["condition"] = torch.randn(2, tiny_control.IN_CHANNELS - tiny.CHANNELS, *latents.shape[2:])
    conditioning["reference"] = latents[:, :, :1].flip(0)
    (_, [feature]), [whole] = through_hooks(
        model.blocks, [0], lambda: model(latents, sigma, conditioning, features=[0])
    )
    assert whole.shape[1] == 60 and torch.equal(feature, whole[:, 15:])


@pytest.mark.parametrize("features", [(2,), (0, -1), 1, (0.5,), "0"])
def test_a_bad_index_is_refused(tiny_wan, features):
    with pytest.raises(UserError, match=r"which has 2\. Pass a tuple of block indices from 0 to 1"):
        load(tiny_wan)(*inputs("t2v")[0], features=features)


@pytest.mark.parametrize("device", DEVICES)
def test_a_hooked_output_stays_valid_under_offloading(deep_wan, device):
    plain, (args, _) = load(deep_wan, device), inputs("t2v", device)
    offloaded = planned(load(deep_wan, device), device, "stream", 0, 5)
    found, expected = (
        results(model, *through_hooks(model.blocks, (0,), partial(model, *args))) for model in (offloaded, plain)
    )
    assert_close(found, expected)
    assert not any(policy.keep_input for policy in offloaded.checkpoint_policies(90))  # streaming's hooks do not count


@pytest.mark.parametrize(
    "name, register",
    [
        ("blocks.1.attn1.to_q", "register_forward_hook"),
        ("blocks.1.attn1.to_q.lora_A.default", "register_forward_hook"),
        ("blocks.0.ffn", "register_forward_pre_hook"),
        ("blocks.0.attn2", "register_full_backward_hook"),
        ("proj_out", "register_forward_hook"),
    ],
)
def test_a_hook_that_would_never_run_is_refused(tiny_wan, name, register):
    model, (args, _) = load(tiny_wan), inputs("t2v")
    expected = model(*args)
    handle = getattr(model.get_submodule(name), register)(lambda *_: None)
    with pytest.raises(UserError, match=f"hook on {name} would never run.*features="):
        model(*args)
    handle.remove()
    assert torch.equal(model(*args), expected)


def test_hooks_on_modules_that_are_called_run(tiny_wan):
    model, calls = load(tiny_wan), []
    model.blocks[0].extra = nn.Tanh()
    model.blocks[0].register_forward_hook(lambda block, args, output: block.extra(output))
    names = ["condition_embedder.timesteps_proj", "blocks.0.extra", "blocks.1", ""]
    for name in names:
        model.get_submodule(name).register_forward_hook(lambda *_, name=name: calls.append(name))
    model(*inputs("t2v")[0])
    assert calls == names


def test_hunyuan_refuses_such_a_hook_too(deep_hunyuan):
    model, _ = hunyuan_tests.pair(deep_hunyuan)
    model.single_transformer_blocks[0].attn.register_forward_hook(lambda *_: None)
    with pytest.raises(UserError, match=r"single_transformer_blocks\.0\.attn would never run"):
        hunyuan_tests.run_ours(model, hunyuan_tests.inputs([3]))


def test_attached_parameters_are_told_from_adapters_gates_and_scales(tiny_wan):
    model = wan.build(wan.read_spec(str(tiny_wan)), ModelConfig(rank=4))
    model.use_sparsity(0.5)
    model.configure(torch.device("cpu"), torch.float32, base_precision="fp8")
    assert model.attached_parameters() == []
    model.head, model.blocks[1].scale = nn.Linear(2, 2, bias=False), nn.Parameter(torch.ones(1))
    assert sorted(model.attached_parameters()) == ["blocks.1.scale", "head.weight"]


class StockWan(Transformer, WanTransformer3DModel):
    """The least that the base class needs: no fused code, and RoPE tables in buffers."""

    naming = wan.WanTransformer.naming
    forward = WanTransformer3DModel.forward

    def block_list(self):
        return list(self.blocks)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("mode", ["recompute", "lean"])
def test_stock_blocks_are_checkpointed_and_offloaded(deep_wan, device, mode):
    model = StockWan.meta_model(wan.read_spec(str(deep_wan))).requires_grad_(True).load_weights(device)
    stock, (args, _) = stock_wan(deep_wan, model), inputs("t2v", device)
    model.set_activation_budget(0, mode)
    seen = []
    for block, policy in zip(model.blocks, model.checkpoint_policies(model.count_tokens(args[0].shape)), strict=True):
        block.forward = partial(checkpointing.checkpoint_block, block.forward, policy)
        block.norm1.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
    found = through_hooks(model.blocks, FEATURES, lambda: stock_wan_velocity(model, *args))
    assert [x.untyped_storage().nbytes() == 0 for x in seen] == [mode == "lean"] * 3 + [False] * 2
    expected = through_hooks(stock.blocks, FEATURES, lambda: stock_wan_velocity(stock, *args))
    assert_close(results(model, *found), results(stock, *expected))
    assert len(seen) == 10  # each block ran again


def test_the_default_estimate_covers_what_a_stock_block_saves(deep_wan):
    model = StockWan.meta_model(wan.read_spec(str(deep_wan))).requires_grad_(True).load_weights("cpu")
    args, _ = inputs("t2v", shape=(4, 32, 32))
    saved = {}
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.setdefault(x.untyped_storage().data_ptr(), x), id):
        stock_wan_velocity(model, *args)
    estimate = model.estimate_memory(args[0].shape)
    estimated = estimate.token_bytes * sum(block.whole for block in estimate.block_activations)
    assert 0.5 < sum(x.untyped_storage().nbytes() for x in saved.values()) / estimated < 1
