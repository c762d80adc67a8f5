"""Blocks as CUDA graphs against the same model run eagerly. On a CPU, a graph calls the captured function again."""

from functools import partial

import pytest
import torch

from reeltune.common.memory import cuda_graphs
from reeltune.common.memory.devices import GIB
from reeltune.common.models import hunyuan, lora, wan
from reeltune.common.models.config import ModelConfig
from tests import tiny, tiny_hunyuan
from tests.oracles import error, stir

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


class RerunPool:
    owner = None

    def warm_up(self, work):
        work()

    def capture(self, work):
        mode = torch.enable_grad if torch.is_grad_enabled() else torch.no_grad
        work()
        return mode()(work)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tiny.wan_folder(tmp_path_factory.mktemp("graphs") / "wan", attention_head_dim=64)


@pytest.fixture
def pair(folder, monkeypatch):
    """Makes two equal models, of which the first uses graphs."""

    def make(device, adapters=("default",), sparsity=None, precision="bf16", room=GIB, family=None, **flags):
        models = []
        for _ in range(2):
            model = family() if family else wan.WanTransformer.meta_model(wan.read_spec(str(folder)))
            model.use_sparsity(sparsity)
            for adapter in adapters:
                lora.make_trainable(model, ModelConfig(rank=8, **flags), adapter)
            dtype = torch.bfloat16 if device == "cuda" else torch.float32
            model.configure(torch.device(device), dtype, base_precision=precision)
            model.set_activation_budget(8 * GIB)
            models.append(stir(model.load_weights(device)))
        if device == "cpu":
            monkeypatch.setattr(cuda_graphs, "GraphPool", RerunPool)
            memory = cuda_graphs.GraphMemory(8 * GIB)
            models[0].cuda_graphs = cuda_graphs.CudaGraphs(models[0].block_list(), 1000, memory, room)
        else:
            assert models[0].use_cuda_graphs((2, tiny.CHANNELS, 5, 20, 20), 8 * GIB)
            models[0].cuda_graphs.max_tokens, models[0].cuda_graphs.pass_budget = 1000, room
        return models

    return make


def call(model, seed, shape=(5, 8, 12), **options):
    normal = partial(torch.randn, generator=torch.Generator().manual_seed(seed))
    latents, sigma, text = normal(2, tiny.CHANNELS, *shape), normal(2).sigmoid(), normal(2, 7, tiny.TEXT_WIDTH)
    device = model.proj_out.weight.device
    return model(latents.to(device), sigma.to(device), {"text": text.to(device)}, **options)


def assert_alike(models, work, bf16_tolerance=1e-2):
    """The same result, and the same gradients on the same weights."""
    found, expected = (work(model) for model in models)
    tolerance = bf16_tolerance if found.is_cuda else 1e-6  # cuDNN sums a gradient in no fixed order
    assert error(found, expected) < tolerance
    ours, theirs = ({n: p.grad for n, p in m.named_parameters() if p.grad is not None} for m in models)
    assert ours.keys() == theirs.keys()
    assert not ours or error(ours, theirs) < tolerance
    with torch.no_grad():
        for model in models:  # in place, as an optimizer does
            for name, parameter in model.named_parameters():
                if name in theirs:
                    parameter.sub_(0.01 * theirs[name].sign())
            model.zero_grad()


def backward(loss, **options):
    loss.backward(**options)
    return loss.detach()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags",
    [{}, {"full": True}, {"room": 0}]
    + [
        pytest.param(flags, marks=pytest.mark.exhaustive)
        for flags in (
            {"sparsity": 0.5},
            {"precision": "fp8"},
            {"precision": "fp8", "room": 0},
            {"full": True, "room": 0},
        )
    ],
    ids=str,
)
def test_training_on_two_buckets_with_accumulation(pair, device, flags):
    models = pair(device, **flags)

    def step(model, number):
        shape = (5, 8, 12) if number % 2 else (1, 20, 20)
        return sum(backward(call(model, 2 * number + n, shape).square().mean()) for n in range(2))

    for number in range(5):
        assert_alike(models, partial(step, number=number))
    assert len(models[0].cuda_graphs.graphs) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_adapters_take_turns_with_a_teacher_in_between(pair, device):
    models = pair(device, ("student", "critic"))

    def step(model, number):
        mine = call(model, number, adapters=("critic" if number % 2 else "student",))
        with torch.no_grad():
            targets = [call(model, 10 * n + number, adapters=()) for n in (1, 2)]
        return backward((mine - targets[0] + 2 * targets[1]).square().mean())

    for number in range(6):
        assert_alike(models, partial(step, number=number))
    assert len(models[0].cuda_graphs.graphs) == 3


@pytest.mark.parametrize("device", DEVICES)
def test_several_passes_in_one_loss_and_a_second_backward(pair, device):
    models = pair(device)

    def step(model):
        loss = (call(model, 0) - call(model, 1)).square().mean() + call(model, 2, (1, 8, 8)).abs().mean()
        return backward(loss, retain_graph=True) + backward(3 * loss)

    for _ in range(3):
        assert_alike(models, step)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("targets", [None, ("blocks.1.attn1.to_q",)], ids=["every block", "only the last"])
def test_features_are_outputs_of_the_graph(pair, device, targets):
    models = pair(device, lora_targets=targets)

    def step(model, number):
        velocity, (last, first) = call(model, number, features=(1, 0))
        return backward(velocity.square().mean() + last.sin().mean() + first.cos().mean() + call(model, 9).mean())

    for number in range(3):
        assert_alike(models, partial(step, number=number))
    assert len(models[0].cuda_graphs.graphs) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_a_graphed_function_follows_its_inputs(device):
    a, b, c = torch.randn(3, 4, 4, generator=torch.Generator().manual_seed(0)).to(device)
    graphed = cuda_graphs.GraphedFunction(torch.matmul, (a, b))
    first, second = graphed(b, c), graphed(c, a)
    torch.testing.assert_close((first, second), (b @ c, c @ a))


def test_a_hook_on_a_block_is_never_skipped(pair):
    model, calls = pair("cpu")[0], []
    model.blocks[1].register_forward_hook(lambda *_: calls.append(1))
    for seed in range(3):
        call(model, seed)
    assert len(calls) == 3
    assert not model.cuda_graphs.graphs


def test_a_ramp_is_captured_only_at_its_end(pair):
    model = pair("cpu", sparsity=0.8)[0]
    for model.sparsity in (0.1, 0.1, 0.5, 0.5):
        call(model, 0)
    assert not model.cuda_graphs.graphs
    for model.sparsity in (0.8, 0.8):
        call(model, 0)
    assert len(model.cuda_graphs.graphs) == 1


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "flags",
    [{"room": 0}, *(pytest.param(f, marks=pytest.mark.exhaustive) for f in ({}, {"precision": "fp8"}))],
    ids=str,
)
def test_one_hunyuan_graph_serves_captions_of_many_lengths(pair, tmp_path, device, flags):
    sizes = {"attention_head_dim": 64, "rope_axes_dim": (16, 24, 24)}
    spec = hunyuan.read_spec(str(tiny_hunyuan.hunyuan_folder(tmp_path, **sizes)))
    models = pair(device, family=partial(hunyuan.HunyuanTransformer.meta_model, spec), **flags)

    def step(model, lengths):
        normal = partial(torch.randn, generator=torch.Generator().manual_seed(sum(lengths)), device="cpu")
        latents, sigma = normal(len(lengths), tiny.CHANNELS, 1, 8, 12), normal(len(lengths)).sigmoid()
        text, pooled = normal(len(lengths), 70, tiny.TEXT_WIDTH), normal(len(lengths), tiny_hunyuan.POOLED_WIDTH)
        given = {"text": text.to(device), "pooled": pooled.to(device), "text_lengths": torch.tensor(lengths)}
        velocity, (hidden,) = model(latents.to(device), sigma.to(device), given, features=(0,))
        return backward(velocity.square().mean() + hidden.sin().mean())

    for lengths in ([5], [64], [1], [33], [70, 3], [9, 65], [66, 66]):
        assert_alike(models, partial(step, lengths=lengths), bf16_tolerance=0.1 if "precision" in flags else 0.02)
    assert len(models[0].cuda_graphs.graphs) == 2


@pytest.mark.parametrize("device", DEVICES)
def test_stills_are_captured_beside_clips_which_give_up_that_memory(pair, device):
    models = pair(device, room=0)
    model, graphs = models[0], models[0].cuda_graphs
    for shape in [(1, 8, 12), (6, 20, 20)] * 3:
        assert_alike(models, lambda model, shape=shape: backward(call(model, 0, shape).square().mean()))
    assert len(graphs.graphs) == 1
    assert (graphs.memory.held > 0) == (device == "cuda")
    assert all(policy.saved is None for policy in model.checkpoint_policies(1200))

    graphs.memory.held = 8 * GIB + 1
    assert all(policy.saved for policy in model.checkpoint_policies(1200))
    for _ in range(3):
        call(model, 0, (1, 8, 8))
    assert len(graphs.graphs) == 1


@pytest.mark.parametrize(
    ("gib", "captured"),
    [(0.3, []), (2, ["still"]), (8, ["still"]), (25, ["still", "short"]), (999, ["still", "short"])],
)
def test_only_small_batches_with_room_to_spare_are_captured(gib, captured):
    """With the sizes of Wan 1.3B."""
    limit = cuda_graphs.max_tokens(46_000_000, 293_000, 2_570_000, int(gib * GIB))
    assert [
        name for name, tokens in {"still": 1560, "short": 7800, "clip": 32760}.items() if tokens <= limit
    ] == captured
