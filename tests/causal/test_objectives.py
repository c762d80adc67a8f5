"""Each stage's loss against its formula in float64, and what the error buckets hold."""

from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel

from recipes import causal_forcing
from reeltune.common.causal import forcing, kv_cache, rollout, trajectories
from reeltune.common.causal.batches import MultiShotBatch
from reeltune.common.causal.kv_cache import CacheIndex, KVCache, Window
from reeltune.common.causal.recycling import ErrorBuffer, Inputs
from reeltune.common.causal.shots import Blocks
from reeltune.common.causal.stream import StreamingConfig
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from tests.causal import helpers
from tests.causal.helpers import distance

SHIFT, WORLD = 5.0, World.single("cpu")
STREAMING = StreamingConfig(Blocks(2), Window(6), SHIFT, "", sigmas=(1.0, 0.9375, 5 / 6, 0.625))
ALWAYS = {"error_clean": 0, "error_context": 1, "error_latent": 1, "error_noise": 1, "error_jitter": 0}


def batch_at(step, real_blocks=(3, 2), sizes=(2, 2, 2), given=False):
    conditioning = helpers.conditioning(sizes, batch=len(real_blocks), given=given)
    mask = torch.tensor([[given <= frame < sum(sizes[:n]) for frame in range(sum(sizes))] for n in real_blocks]).float()
    latents = conditioning.apply_first_frame(helpers.clip(conditioning, "clip"))
    return MultiShotBatch(
        latents, {}, ("clip",) * len(real_blocks), (0, step), 0, conditioning, real_blocks, mask, mask.sum().item()
    )


def stage(kind, dit, frozen=None, **flags):
    run = SimpleNamespace(
        train=lambda _, model, **__: SimpleNamespace(model=model), frozen=lambda *_: frozen, world=WORLD
    )
    run.keep, run.folder = lambda *_: None, Path("unused")
    clips = SimpleNamespace(shape=(4, 6, 4, 6), probing=False, fingerprint="", negative=helpers.noise(1, 3, 16))
    clips.sizes = 2, 2, 2
    count = {causal_forcing.Teacher: 1, causal_forcing.Dmd: 3}.get(kind, 2)
    return kind(causal_forcing.Config(block_frames=2, **flags), STREAMING, run, clips, *[dit] * count)


def error_buffer(blocks=STREAMING.blocks, frames=6, **flags):
    return ErrorBuffer(causal_forcing.Config(**flags), WORLD, blocks, (4, frames, 4, 6), torch.float32)


def shifted(u):
    return SHIFT * u / (1 + (SHIFT - 1) * u)


def wide(per_block):
    return per_block.double().repeat_interleave(2, 1)[:, None, :, None, None]


def masked_mean(batch, squares):
    return (squares.mean((1, 3, 4)) * batch.mask).sum() / batch.mask.sum()


@pytest.mark.parametrize("given", [False, True])
def test_the_recycled_loss_equals_a_float64_reference(dit, given):
    """With one entry in one bucket, the second step's errors are those of the first step's only real block."""
    teacher = stage(causal_forcing.Teacher, dit, error_recycling=True, error_buckets=1, error_entries=1, **ALWAYS)
    table = shifted(1 - torch.arange(1000, dtype=torch.float64) / 1000)
    bell = torch.exp(-2 * (table - 0.5) ** 2)
    latent_error = noise_error = torch.zeros(1, 4, 6, 4, 6)
    for step, batch in enumerate([batch_at(1, (1,), given=given), batch_at(2, given=given)], 1):
        x, noise = batch.latents.double(), batch.normal("noise").double() + noise_error
        levels = shifted(batch.per_block("sigma").double())
        sigma = wide(levels)
        noisy, target = (1 - sigma) * (x + latent_error) + sigma * noise, noise - x
        velocity = forcing.teacher_forced(
            dit, noisy.float(), levels.float(), batch.block_conditioning, (x + latent_error).float()
        )
        weight = (torch.exp(-2 * (sigma - 0.5) ** 2) - bell.min()) / (bell - bell.min()).mean()
        reference, ours = masked_mean(batch, weight * (velocity - target) ** 2), teacher.loss(step, batch).value
        assert ours.item() == pytest.approx(reference.item(), rel=1e-5)
        assert distance(helpers.gradients(dit, ours), helpers.gradients(dit, reference)) < 1e-5

        errors = torch.stack([noisy - sigma * velocity - x, (1 - sigma) * (velocity - target)]).detach()[:, :1, :, :2]
        errors[:, :, :, :given] = 0
        latent_error, noise_error = errors.repeat(1, 1, 1, 3, 1, 1)
        assert latent_error.abs().mean() > 0.01


def fill(buckets, step, batch, levels, marks):
    """Collect errors whose value, in each block, is its mark: at sigma 1, the latent error is minus the velocity."""
    zeros, ones = torch.zeros_like(batch.latents), torch.ones_like(batch.mask)
    velocity = -batch.block_conditioning.per_frame(marks)[:, None, :, None, None].expand_as(zeros)
    buckets.collect(step, replace(batch, latents=zeros), levels, ones, Inputs(zeros, zeros, zeros), velocity)


def added(buckets, step, batch, levels):
    """The mark that each block's latents, and its context, were given."""
    batch = replace(batch, latents=torch.zeros_like(batch.latents))
    inputs = buckets.inject(step, batch, levels, batch.latents)
    return [
        x[:, 0, [span.start for span in batch.block_conditioning.spans], 0, 0] for x in (inputs.latents, inputs.context)
    ]


@pytest.mark.parametrize("positions", [False, True])
def test_errors_come_from_the_same_level_and_for_the_context_from_any(positions):
    buckets = error_buffer(error_buckets=4, error_positions=positions, **ALWAYS)
    marks = torch.tensor([[1.0, 2, 3], [4, torch.nan, 6]])  # the 6 is padding
    fill(buckets, 1, batch_at(1), torch.tensor([[0.1, 0.1, 0.3], [0.9, 0.6, 0.6]]), marks)
    many = batch_at(2, (3,) * 64)
    latents, context = added(buckets, 2, many, torch.tensor([0.2, 0.7, 0.4]).expand(64, -1))
    assert [set(column.tolist()) for column in latents.T] == [{1} if positions else {1, 2}, {0}, {3}]
    assert [set(column.tolist()) for column in context.T] == ([{1, 4}, {2}, {3}] if positions else [{1, 2, 3, 4}] * 3)


def test_shares_jitter_and_the_starting_step():
    buckets, levels = error_buffer(error_buckets=1, error_start=3, error_latent=0.5), torch.zeros(400, 3)
    fill(buckets, 1, batch_at(1), levels[:2], torch.ones(2, 3))
    many = batch_at(3, (3,) * 400)
    assert not any(x.any() for x in added(buckets, 2, many, levels))
    latents, context = added(buckets, 3, many, levels)
    assert latents.bool().float().mean() == pytest.approx(0.8 * 0.5, abs=0.07)
    assert context.bool().float().mean() == pytest.approx(0.8 * 0.9, abs=0.07)
    assert 0.7 <= context[context > 0].min() < 0.72 and 1.28 < context.max() <= 1.3


def test_a_lone_first_frame_is_left_alone():
    buckets, batch = error_buffer(Blocks(2, True), 5, error_buckets=1, **ALWAYS), batch_at(1, (2,), (1, 2, 2))
    fill(buckets, 1, batch, torch.zeros(1, 3), torch.tensor([[1.0, 2, 3]]))
    assert [x.tolist() for x in added(buckets, 2, batch, torch.zeros(1, 3))] == [[[0, 2, 2]]] * 2


def test_the_buckets_stay_within_their_memory_and_new_errors_replace_old():
    entry = 4 * 2 * 4 * 6 * 4
    buckets = error_buffer(error_buckets=2, error_memory_gb=13 * entry / 2**30, **ALWAYS)  # 3 of 2 kinds in 2 buckets
    levels = torch.tensor([[0.1, 0.9, 0.1]] * 2)
    for step in range(1, 30):
        fill(buckets, step, batch_at(step), levels, torch.full((2, 3), float(step)))
    held = [x for name, x in buckets.state().items() if name != "counts"]
    assert sum(x.nbytes for x in held) == 12 * entry and buckets.state()["latent.0"].min() > 15
    with pytest.raises(UserError, match="--error-memory-gb"):
        error_buffer(error_buckets=2, error_memory_gb=3 * entry / 2**30)


def test_buckets_beyond_the_hosts_memory_are_announced_and_a_restore_holds_them_once(monkeypatch, capsys):
    buckets = error_buffer(error_buckets=2, **ALWAYS)
    assert not capsys.readouterr().err
    fill(buckets, 1, batch_at(1), torch.tensor([[0.1, 0.9, 0.1]] * 2), torch.ones(2, 3))
    monkeypatch.setattr("reeltune.common.memory.devices.host_limit", lambda: 1000)
    other, state = error_buffer(error_buckets=2), dict(buckets.state())
    assert "Lower --error-memory-gb" in capsys.readouterr().err
    other.restore(state)
    torch.testing.assert_close(other.state(), buckets.state())
    assert list(state) == ["counts"]


def test_trajectories_are_eulers_on_the_shifted_grid():
    def teacher(x, sigma):
        return x.sin() + sigma.view(-1, 1)

    noise = helpers.noise(2, 5)
    grid, states = [shifted(1 - k / 48) for k in range(49)], [noise.double()]
    for now, then in pairwise(grid):
        states.append(states[-1] - (now - then) * teacher(states[-1], torch.full((2,), now)))
    assert (
        distance(trajectories.solve(teacher, noise, STREAMING.sigmas, SHIFT, 48), torch.stack(states[12::12], 1)) < 1e-6
    )


@pytest.fixture
def frozen(three_heads):
    model = helpers.load(three_heads).requires_grad_(False)
    model.proj_out.weight.mul_(0.5)
    return model


def test_the_ode_loss_regresses_to_the_trajectorys_end_with_the_real_clip_as_context(dit, frozen):
    ode, batch = stage(causal_forcing.Ode, dit, frozen, stage="ode"), batch_at(1, (3, 2, 3, 1))
    states, index = helpers.noise(4, 5, 4, 6, 4, 6), (4 * batch.uniform("state")).long()
    sigma, noisy = torch.tensor(STREAMING.sigmas)[index], torch.stack([states[n, i] for n, i in enumerate(index)])
    clean = noisy - sigma.view(-1, 1, 1, 1, 1) * forcing.teacher_forced(
        dit, noisy, sigma, batch.block_conditioning, batch.latents
    )
    reference = masked_mean(batch, (clean.double() - states[:, 4]) ** 2)
    assert len(set(index.tolist())) > 1
    assert ode.loss(batch, states).value.item() == pytest.approx(reference.item(), rel=1e-5)


@torch.no_grad()
def test_the_consistency_target_lies_one_guided_step_of_the_teacher_on(dit, frozen):
    consistency, batch = stage(causal_forcing.Consistency, dit, frozen, stage="consistency"), batch_at(1)
    index = (47 * batch.uniform("sigma")).floor().double().view(-1, 1, 1, 1, 1)
    sigma, lower = shifted(1 - index / 48), shifted(1 - (index + 1) / 48)

    def velocity(model, x, level, conditioning=batch.block_conditioning):
        return forcing.teacher_forced(model, x.float(), level.flatten().float(), conditioning, batch.latents).double()

    noisy = (1 - sigma) * batch.latents + sigma * batch.normal("noise")
    unwanted = velocity(frozen, noisy, sigma, batch.block_conditioning.with_prompt(consistency.clips.negative))
    stepped = noisy - (sigma - lower) * (unwanted + 3 * (velocity(frozen, noisy, sigma) - unwanted))
    error = (noisy - sigma * velocity(dit, noisy, sigma)) - (stepped - lower * velocity(dit, stepped, lower))
    ours = consistency.loss(batch, *consistency.input_and_target(batch)).value
    assert ours.item() == pytest.approx(masked_mean(batch, error**2).item(), rel=1e-3)  # a difference of near values


def test_distribution_matching_pushes_a_rollout_by_the_scores_of_plain_wan(dit, frozen, three_heads):
    """The critic and the guided teacher are stock diffusers models, and the formula is in float64."""
    dmd = stage(causal_forcing.Dmd, dit, frozen, stage="dmd")
    batch = batch_at(1)
    batch = replace(batch, block_conditioning=replace(batch.block_conditioning, prompts=(0, 0, 0)))
    stock = WanTransformer3DModel.from_pretrained(three_heads / "transformer").requires_grad_(False)

    def velocity(x, sigma, text, strength=1.0):
        padded = F.pad(text, (0, 0, 0, 512 - text.shape[1])).expand(2, -1, -1)
        weights = {"proj_out.weight": strength * stock.proj_out.weight}
        return torch.func.functional_call(stock, weights, (x.float(), 1000 * sigma.flatten().float(), padded)).sample

    def noised(role):
        sample, noise, sigma = dmd.sample(1, batch, role)
        assert distance(sigma, shifted(batch.uniform(f"{role} sigma").double()).clamp(0.02, 0.98)) < 1e-6
        sigma = sigma.double().view(-1, 1, 1, 1, 1)
        return sample, noise, sigma, ((1 - sigma) * sample + sigma * noise).detach()

    text, (sample, _, sigma, noisy) = batch.block_conditioning.text[:, 0], noised("generator")
    wanted, unwanted = (velocity(noisy, sigma, words, 0.5) for words in (text, dmd.clips.negative))
    real, fake = noisy - sigma * (wanted + 3 * (wanted - unwanted)), noisy - sigma * velocity(noisy, sigma, text)
    push = (fake - real) / (sample.detach() - real).abs().mean((1, 2, 3, 4), keepdim=True)
    ours = dmd.generator_loss(1, batch).value
    assert distance(helpers.gradients(dit, ours), helpers.gradients(dit, (push * sample).mean())) < 1e-4

    sample, noise, sigma, noisy = noised("critic")
    reference = (velocity(noisy, sigma, text).double() - (noise - sample)).square().mean()
    assert dmd.critic_loss(1, batch).value.item() == pytest.approx(reference.item(), rel=1e-5)


@pytest.mark.parametrize("window", [Window(100), Window(4), Window(5, 1), Window(8, 3)], ids=str)
def test_the_memory_plan_counts_what_a_rollout_really_caches(dit, window):
    conditioning = helpers.conditioning((1, 2, 2, 2, 2, 2, 2))
    rolling, caches = rollout.Rollout(dit, conditioning, KVCache(CacheIndex(window))), []
    for block in helpers.clip(conditioning, "clip").split(conditioning.sizes, 2):
        caches.append(rolling.cache.snapshot())
        rolling.commit(block)
    frames = kv_cache.nbytes(caches) / kv_cache.nbytes(caches[1:2])
    assert 0 <= rollout.frames_cached(conditioning.sizes, window) - frames < 1
