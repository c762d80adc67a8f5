"""Memory plans move tensors about and recompute them, and change no result."""

import weakref
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from diffusers import AutoencoderKLWan
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.memory import offload, planner
from reeltune.common.memory.checkpointing import ActivationSizes
from reeltune.common.memory.devices import GIB
from reeltune.common.models import hunyuan, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan import encoder
from tests import tiny, tiny_hunyuan
from tests.models.test_wan_forward import inputs
from tests.oracles import error, gradients, stir

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("deep")
    return {
        wan: tiny.wan_folder(root / "wan", "moe", num_layers=5),
        hunyuan: tiny_hunyuan.hunyuan_folder(root / "hunyuan", num_layers=2, num_single_layers=3),
    }


def build(family, folder, component="transformer", **flags):
    return family.build(family.read_spec(str(folder)), ModelConfig(rank=4, **flags), component)


def batch(model, device):
    (latents, sigma, conditioning), target = inputs("t2v", device)
    if "pooled_projection_dim" in model.config:
        generator = torch.Generator().manual_seed(0)
        text = torch.randn(2, 7, model.config.text_embed_dim, generator=generator).to(device)
        pooled = torch.randn(2, model.config.pooled_projection_dim, generator=generator).to(device)
        conditioning = {"text": text, "text_lengths": torch.tensor([3, 7]), "pooled": pooled}
    return (latents, sigma, conditioning), target


def absent(model):
    """The blocks whose frozen weights are not on the device."""
    frozen = (next(p for p in block.parameters() if not p.requires_grad) for block in model.block_list())
    return [index for index, parameter in enumerate(frozen) if not parameter.untyped_storage().nbytes()]


def offloaded(model, device, streamed=0, offloader=None, takes_turns=False):
    offloader = offloader or offload.BlockOffloader(torch.device(device))
    offloader.load(model, takes_turns)
    offloader.stream(model, streamed)
    return stir(model)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("family", [wan, hunyuan])
@pytest.mark.parametrize(
    "mode, budget, streamed, flags",
    [
        pytest.param("offload", 0, 0, {}, marks=pytest.mark.exhaustive),
        ("offload", 0, 0, {"full": True}),
        pytest.param("stream", 0, 5, {}, marks=pytest.mark.exhaustive),
        ("stream", 0, 2, {"lora_targets": ("to_q",)}),
        ("keep", None, 5, {"lora_targets": ("to_q",)}),
        ("lean", 0, 5, {}),
        pytest.param("lean", 0, 0, {"full": True}, marks=pytest.mark.exhaustive),
    ],
)
def test_every_mode_gives_the_same_gradients(folders, device, family, mode, budget, streamed, flags):
    plain = stir(build(family, folders[family], **flags).load_weights(device))
    model = offloaded(build(family, folders[family], **flags), device, streamed)
    model.set_activation_budget(budget, mode)
    args, target = batch(model, device)
    for dit in (plain, model):
        F.mse_loss(dit(*args), target).backward()
        # Two passes before one backward, and a pass without gradients between them, as rollouts make.
        first = dit(*args)
        with torch.no_grad():
            other = dit(first, *args[1:])
        F.mse_loss(first + dit(other, *args[1:]), target).backward()
    found, expected = ({n: g for n, g in gradients(dit).items() if g is not None} for dit in (model, plain))
    assert error(found, expected) < 1e-5


@pytest.mark.parametrize("device", DEVICES)
def test_streaming_holds_two_blocks_and_offloading_two_inputs(folders, device):
    model = offloaded(build(wan, folders[wan]), device, streamed=5)
    model.set_activation_budget(0, "stream")
    away, block_inputs = [], []

    def recording_input(forward, x, *rest):
        away.append(absent(model))
        block_inputs.append(x)
        return forward(x, *rest)

    for block in model.block_list():
        block.forward = partial(recording_input, block.forward)  # a hook would keep the input on the device
    args, target = batch(model, device)
    loss = F.mse_loss(model(*args), target)
    assert away == [[2, 3, 4], [0, 3, 4], [0, 1, 4], [0, 1, 2], [0, 1, 2, 3]]
    assert [x.untyped_storage().nbytes() > 0 for x in block_inputs] == [False, False, False, True, True]

    watched = [weakref.ref(x.untyped_storage()) for x in block_inputs]
    block_inputs.clear()
    loss.backward()
    assert absent(model) == [1, 2, 3, 4]
    assert not any(storage() for storage in watched)  # though the loss, and so the graph, is still here


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget, streamed", [pytest.param(0, 0, marks=pytest.mark.exhaustive), (None, 0), (0, 3)])
def test_turns_change_no_result(folders, device, budget, streamed):
    results = []
    for offloader in (None, offload.BlockOffloader(torch.device(device))):
        models = [build(wan, folders[wan], component) for component in ("transformer", "transformer_2")]
        for model in models:
            offloaded(model, device, streamed if offloader else 0, offloader, takes_turns=bool(offloader))
            model.set_activation_budget(budget)
        (first, second), (args, target) = models, batch(models[0], device)
        F.mse_loss(second(*args), target).backward()
        velocity = first(*args)
        with torch.no_grad():
            other = second(*args)  # sends the first away before its backward pass
        F.mse_loss(velocity, other).backward()
        results.append([gradients(model) for model in models])
    assert all(error(found, expected) < 1e-5 for found, expected in zip(*results, strict=True))


@pytest.mark.parametrize("device", DEVICES)
@torch.no_grad()
def test_only_the_called_model_is_present_and_nothing_is_copied_back(folders, device):
    offloader = offload.BlockOffloader(torch.device(device))
    first, second = (
        offloaded(build(wan, folders[wan], component), device, 0, offloader, takes_turns=True)
        for component in ("transformer", "transformer_2")
    )
    frozen, args = [p for p in first.parameters() if not p.requires_grad], batch(first, device)[0]
    assert offloader.absent_bytes() >= sum(parameter.nbytes for parameter in frozen)
    expected = first(*args)
    assert (absent(first), absent(second), offloader.absent_bytes()) == ([], [0, 1, 2, 3, 4], 0)
    for parameter in frozen:
        parameter.fill_(torch.nan)  # on the device's copy, which must be thrown away
    second(*args)
    assert (absent(first), absent(second)) == ([0, 1, 2, 3, 4], [])
    assert torch.equal(first(*args), expected)


BLOCK = ActivationSizes(
    100, {"attention": 100, "ffn_out": 100}, {"qkv": 300}, whole=2000, scratch=600, feed_forward=800
)
ESTIMATE = planner.Estimate(3 * GIB, [GIB * 2 // 3] * 40, [BLOCK] * 40, token_bytes=GIB // 320)


@given(room=st.integers(11, 120), host=st.integers(45, 120))
def test_the_chosen_plan_fits_and_less_room_never_streams_less(room, host):
    plan, roomier = (planner.choose([ESTIMATE], gib * GIB, host * GIB) for gib in (room, room + 3))
    assert plan.device_bytes <= room * GIB and plan.host_bytes <= host * GIB
    order = ["keep", "offload", "stream", "lean"]
    assert (order.index(roomier.mode), roomier.streamed) <= (order.index(plan.mode), plan.streamed)


def test_a_run_on_stills_leaves_room_for_a_sample():
    stills = replace(ESTIMATE, token_bytes=ESTIMATE.token_bytes // 21)
    assert planner.choose([stills], 14 * GIB, 64 * GIB).budget < ESTIMATE.sample_bytes
    assert planner.choose([stills], 14 * GIB, 64 * GIB, spare=ESTIMATE.sample_bytes).budget >= 3.1 * GIB


@pytest.mark.parametrize("variant", ["t2v", pytest.param("ti2v", marks=pytest.mark.exhaustive)])
def test_a_vae_that_runs_out_of_memory_turns_to_tiles_and_says_so_once(wan_folders, variant, monkeypatch, capsys):
    spec, cpu = wan.read_spec(str(wan_folders(variant))), torch.device("cpu")
    video = torch.randint(256, (5, 32, 576, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))

    def both_ways():
        with wan.Encoder(spec).video(cpu) as encode:
            encoded = encode({"video": video})
        return encoded, encoder.Vae(spec, cpu).decode(encoded["latents"])

    def short_of_memory(code):
        def limited(model, clip):
            if not model.use_tiling:
                raise torch.OutOfMemoryError
            return code(model, clip)

        return limited

    whole, _ = both_ways()
    encoder._warn_of_tiles.cache_clear()
    for task in ("encode", "decode"):
        monkeypatch.setattr(AutoencoderKLWan, task, short_of_memory(getattr(AutoencoderKLWan, task)))
    (tiled, frames), _ = both_ways(), both_ways()
    assert tiled.keys() - whole.keys() == {"tiled"} and frames.shape == video.shape
    assert 0 < error(tiled["latents"], whole["latents"]) < 0.1
    assert capsys.readouterr().err.count("blended tiles") == 2


@pytest.mark.parametrize(
    "room, host, mode, streamed",
    [(64, 64, "keep", 0), (62, 64, "offload", 0), (39, 64, "offload", 0), (30, 64, "stream", 16), (12, 64, "lean", 39)],
)
def test_modes_by_hand(room, host, mode, streamed):
    """Weights are 3 + 26.7 GiB, a block's backward 8.1, kept activations 25 and those of the last two blocks 1.25."""
    plan = planner.choose([ESTIMATE], room * GIB + GIB // 10, host * GIB)
    assert (plan.mode, plan.streamed) == (mode, (streamed,))


@pytest.mark.parametrize(
    "room, host, mode, turns, host_gib",
    [(128, 120, "keep", False, 4), (70, 120, "keep", True, 57), (70, 32, "offload", False, 26)],
)
def test_experts_take_turns_only_when_they_must(room, host, mode, turns, host_gib):
    """Each has 3 + 26.7 GiB of weights. A step takes 33.1 GiB, so 70 GiB hold both if 22.5 of those are offloaded."""
    plan = planner.choose([replace(ESTIMATE, takes_turns=True)] * 2, room * GIB, host * GIB)
    assert (plan.mode, plan.takes_turns, plan.streamed) == (mode, turns, (0, 0))
    assert plan.host_bytes // GIB == host_gib


@pytest.mark.parametrize("gradients, accumulates, more", [(5, False, 0), (30, False, 6.25), (5, True, 5)])
def test_gradients_take_the_place_of_the_activations_that_made_them(gradients, accumulates, more):
    """The backward pass frees 23.75 GiB on its way to the last two blocks."""
    estimate = replace(ESTIMATE, gradients=gradients * GIB, accumulates=accumulates)
    found, without = (planner.choose([d], 200 * GIB, 64 * GIB, "recompute").device_bytes for d in (estimate, ESTIMATE))
    assert (found - without) / GIB == pytest.approx(more, abs=1e-3)


def test_cached_keys_and_values_displace_activations():
    plain, cached = (planner.choose([replace(ESTIMATE, kv_cache=gib * GIB)], 64 * GIB, 64 * GIB) for gib in (0, 10))
    assert (plain.mode, cached.mode) == ("keep", "offload") and cached.device_bytes <= 64 * GIB
    assert (cached.host_bytes - plain.host_bytes) / GIB == pytest.approx(9, abs=0.7)
