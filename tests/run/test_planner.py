"""What the planner counts, and the advice that it gives, for Wan 1.3B on GPUs of given sizes."""

from types import SimpleNamespace

import pytest
import torch

from benchmarks import full_size
from reeltune.common.distributed.world import World
from reeltune.common.memory import devices
from reeltune.common.memory.devices import GIB
from reeltune.common.models import wan
from reeltune.common.run import TrainConfig
from reeltune.common.run.placement import RunPlanner

SHAPE = 1, 16, 21, 60, 104
FRAME = 2 * 30 * (30 * 52) * 1536 * 2
"""Bytes: keys and values, layers, tokens, width, bf16."""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    spec = wan.read_spec(str(full_size.write_configs("wan-1.3b", tmp_path_factory.mktemp("model"))))
    return full_size.meta_model(wan.WanTransformer, spec, None)


@pytest.fixture
def planner(model, monkeypatch):
    monkeypatch.setattr(devices, "host_limit", lambda: 64 * GIB)

    def planner(kind="replicated", loaded=True, state_bytes=8, **flags):
        setup = SimpleNamespace(world=World.single(torch.device("cpu")), kind=kind)
        made = RunPlanner(setup, TrainConfig(dry_run=True, **flags), (1, 1))
        if loaded:
            made.add_role(model, 10**6, ema=False, takes_turns=False, state_bytes=state_bytes)
        return made

    return planner


def test_a_step_counts_its_rollouts_keys_and_values(planner):
    plain, cached = (planner(memory_gb=40, memory_plan="recompute").plan(SHAPE, frames, 0) for frames in (0, 18))
    assert cached.device_bytes - plain.device_bytes == 18 * FRAME


@pytest.mark.parametrize("state_bytes, reserved", [(0, 0), (4, 0), (8, 3 * GIB)])
def test_the_optimizers_own_state_and_plain_modules_are_counted(planner, state_bytes, reserved):
    adamw, other = (planner(state_bytes=size, memory_gb=40, memory_plan="recompute") for size in (8, state_bytes))
    other.reserved = reserved
    difference = other.plan(SHAPE, 0, 0).device_bytes - adamw.plan(SHAPE, 0, 0).device_bytes
    assert difference == (state_bytes - 8) * 10**6 + reserved


def test_a_causal_sample_gets_room_for_its_window(planner):
    stills, made = (1, 16, 1, 60, 104), planner(memory_gb=16)
    spare = made.sample_bytes(SHAPE[1:], 42)
    assert 42 * FRAME < spare < 1.2 * 42 * FRAME
    assert made.plan(stills, 0, 0).streamed == (0,)
    assert made.plan(stills, 0, spare).budget >= spare > made.plan(stills, 0, 0).budget


@pytest.mark.parametrize(
    "kind, flags, offered, withheld",
    [
        ("replicated", {}, "lean fp8 fsdp2 --memory-gb", "nvfp4 --batch-size --full"),
        ("replicated", {"memory_gb": 2}, "fp8", "lean"),
        ("replicated", {"memory_plan": "lean", "base_precision": "fp8", "batch_size": 2}, "nvfp4 --batch", "lean fp8"),
        ("replicated", {"base_precision": "nvfp4"}, "lean", "--base-precision"),
        ("fsdp2", {"full": True}, "--full --sp-size", "--base-precision fsdp2"),
        ("deepspeed", {}, "lean", "--base-precision fsdp2"),
    ],
)
def test_advice_leaves_out_what_is_in_force_or_impossible(planner, kind, flags, offered, withheld):
    made = planner(kind, **{"memory_gb": 16} | flags)
    made.plan(SHAPE, 0, 0)
    advice = " ".join(made.ways_out())
    assert [word for word in f"{offered} {withheld}".split() if word in advice] == offered.split()


def test_advice_during_encoding_is_about_the_clips(planner):
    assert planner(loaded=False, memory_gb=4).ways_out() == ["raise --memory-gb", "lower --frames, --height or --width"]
