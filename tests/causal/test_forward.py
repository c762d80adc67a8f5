"""The masked passes, the cache and stock diffusers agree."""

from dataclasses import replace
from itertools import pairwise

import pytest
import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from hypothesis import given, settings
from hypothesis import strategies as st

from reeltune.common import schedulers
from reeltune.common.causal import forcing, kv_cache
from reeltune.common.causal.kv_cache import CacheIndex, KVCache, StaticKVCache, Window
from reeltune.common.causal.rollout import Rollout, self_rollout
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.wan.layout import AttentionLayout
from tests.causal import helpers
from tests.causal.helpers import clip, distance, gradients

ALL = Window(1000)
SIGMAS = (0.9, 0.25, 0.6, 1.0)
LAYOUTS = [((3, 3, 3), False), ((2, 2, 2, 2), True), ((1, 2, 2), False), ((1, 2, 2), True), ((3,), False)]


def levels(conditioning):
    return (
        torch.tensor(SIGMAS[: len(conditioning.sizes)]).expand(len(conditioning.text), -1).to(conditioning.text.device)
    )


def rolled_out(dit, noisy, conditioning, clean, window=ALL, store="dynamic"):
    index = CacheIndex(window)
    cache = KVCache(index) if store == "dynamic" else StaticKVCache(index, len(dit.blocks), sum(conditioning.sizes))
    rollout, velocities = Rollout(dit, conditioning, cache, graphs=store == "graphed"), []
    for span, sigma in zip(conditioning.spans, SIGMAS * 3, strict=False):
        velocities.append(rollout.velocity(noisy[:, :, span], sigma))
        rollout.commit(clean[:, :, span])
    return velocities


@pytest.mark.parametrize(("sizes", "given"), LAYOUTS)
def test_teacher_forcing_equals_the_cached_rollout_block_by_block(dit, sizes, given):
    conditioning = helpers.conditioning(sizes, given=given)
    noisy, clean = clip(conditioning, "noisy"), clip(conditioning, "clean")
    forced = forcing.teacher_forced(dit, noisy, levels(conditioning), conditioning, clean)
    for ours, cached in zip(forced.split(sizes, 2), rolled_out(dit, noisy, conditioning, clean), strict=True):
        assert distance(ours, cached) < 1e-5


@pytest.mark.parametrize("diffusion", [False, True])
def test_a_pass_equals_stock_diffusers_under_a_mask(dit, three_heads, diffusion, monkeypatch):
    """Stock gets [clean, noisy] end to end, a level for each token, and masks that say who sees whom."""
    stock = WanTransformer3DModel.from_pretrained(three_heads / "transformer")
    conditioning = helpers.conditioning((1, 2, 2, 2))
    noisy, clean, sigma = clip(conditioning, "noisy"), clip(conditioning, "clean"), levels(conditioning)
    block = torch.repeat_interleave(6 * torch.tensor(conditioning.sizes)).repeat(2)
    is_clean = torch.arange(len(block)) < len(block) // 2
    same_copy, earlier = is_clean[:, None] == is_clean, block < block[:, None]
    sees = (same_copy & (block[:, None] == block)) | (earlier & (same_copy if diffusion else is_clean))
    reads = torch.tensor(conditioning.prompts)[block][:, None] == torch.arange(4 * 512) // 512
    for layer in stock.blocks:
        layer.attn1.register_forward_pre_hook(lambda _, args: (*args[:2], sees, args[3]))
        layer.attn2.register_forward_pre_hook(lambda _, args: (*args[:2], reads, args[3]))
    table = tuple(half.repeat(1, 2, 1, 1) for half in stock.rope(noisy))
    monkeypatch.setattr(stock.rope, "forward", lambda _: table)
    timesteps = 1000 * sigma[:, block] * ~is_clean
    text = F.pad(conditioning.text, (0, 0, 0, 512 - 5)).flatten(1, 2)
    theirs = stock(torch.cat([clean, noisy], 2), timesteps, text).sample[:, :, 7:]

    if diffusion:
        ours = forcing.diffusion_forced(dit, noisy, sigma, conditioning)
    else:
        ours = forcing.teacher_forced(dit, noisy, sigma, conditioning, clean)
    assert distance(ours, theirs) < 1e-5
    assert distance(gradients(dit, ours.square().mean()), gradients(stock, theirs.square().mean())) < 1e-5


@pytest.mark.parametrize("changed", ["noisy", "clean", "prompt", "sigma"])
@pytest.mark.parametrize("diffusion", [False, True])
@torch.no_grad()
def test_a_later_change_never_reaches_an_earlier_block(dit, changed, diffusion):
    conditioning = replace(helpers.conditioning((2, 2, 2, 2)), prompts=(0, 1, 2, 3))
    inputs = {
        "noisy": clip(conditioning, "noisy"),
        "clean": clip(conditioning, "clean"),
        "sigma": levels(conditioning).clone(),
    }

    def blocks():
        if diffusion:
            return forcing.diffusion_forced(dit, inputs["noisy"], inputs["sigma"], conditioning).split(2, 2)
        return forcing.teacher_forced(dit, inputs["noisy"], inputs["sigma"], conditioning, inputs["clean"]).split(2, 2)

    before = blocks()
    third = {"prompt": conditioning.text[:, 2], "sigma": inputs["sigma"][:, 2]}.get(changed)
    (inputs[changed][:, :, 4] if third is None else third).mul_(0.5)
    moved = [not torch.equal(a, b) for a, b in zip(before, blocks(), strict=True)]
    reaches = {"noisy": [True, diffusion], "sigma": [True, diffusion], "prompt": [True, True]}
    assert moved == [False, False, *reaches.get(changed, [False, not diffusion])]


def test_a_bidirectional_pass_under_one_prompt_is_plain_wan(dit):
    conditioning = replace(helpers.conditioning((2, 2), given=True), prompts=(1, 1))
    noisy, sigma = clip(conditioning, "noisy"), torch.tensor([0.3, 0.8])
    plain = dit(noisy, sigma, {"text": conditioning.text[:, 1], "first_frame": conditioning.first_frame})
    assert distance(forcing.bidirectional(dit, noisy[:, :, 1:], sigma, conditioning), plain[:, :, 1:]) < 1e-6


class Renumbered(AttentionLayout):
    """The textbook cache: keys are stored unrotated, and each pass numbers what it sees from 0."""

    def __init__(self, dit, stored, visible, frames, prompt, write):
        super().__init__([0] * len(frames), [prompt] * len(frames))
        self.dit, self.stored, self.visible, self.frames, self.write = dit, stored, visible, frames, write

    def layer(self, index, dense):
        def rotated(x, first):
            count = x.shape[1] // 6
            table = self.dit.angles((count, 1, 1), x.device, tuple(range(first, first + count)))
            turn = torch.view_as_complex(table.repeat_interleave(6, 0).unflatten(1, (-1, 2)))[:, None]
            return torch.view_as_real(torch.view_as_complex(x.unflatten(3, (-1, 2))) * turn).flatten(3)

        def attend(q, k, v, *, grid):
            for frame, *pair in zip(self.frames, k.split(6, 1), v.split(6, 1), strict=True) if self.write else ():
                self.stored[index, frame] = pair
            k, v = (torch.cat([*(self.stored[index, f][n] for f in self.visible), x], 1) for n, x in enumerate((k, v)))
            return dense(rotated(q, len(self.visible)), rotated(k, 0), v)

        return attend


VISIBLE = {
    Window(6): [[], [0, 1], [0, 1, 2, 3], [2, 3, 4, 5], [4, 5, 6, 7], [6, 7, 8, 9], [8, 9, 10, 11]],
    Window(6, 1): [[], [0, 1], [0, 1, 2, 3], [0, 3, 4, 5], [0, 5, 6, 7], [0, 7, 8, 9], [0, 9, 10, 11]],
    Window(5, 1, True): [[], [0, 1], [0, 2, 3], [0, 2, 5], [0, 2, 7], [0, 8, 9], [0, 8, 11]],
}


@pytest.mark.parametrize("window", VISIBLE, ids=str)
@pytest.mark.parametrize("store", ["dynamic", "graphed", pytest.param("static", marks=pytest.mark.exhaustive)])
@torch.no_grad()
def test_past_the_window_positions_count_from_its_start(dit, window, store):
    conditioning = helpers.conditioning((2,) * 7, cuts=(1, 4))
    noisy, clean, stored = clip(conditioning, "noisy"), clip(conditioning, "clean"), {}
    ours = rolled_out(dit, noisy, conditioning, clean, window, store)
    for block, (span, visible) in enumerate(zip(conditioning.spans, VISIBLE[window], strict=True)):
        for latents, sigma in ((noisy, SIGMAS[block % 4]), (clean, 0.0)):
            frames = range(span.start, span.stop)
            attention = Renumbered(dit, stored, visible, frames, conditioning.prompts[block], write=not sigma)
            theirs = dit(latents[:, :, span], torch.full((2,), sigma), {"text": conditioning.text}, attention=attention)
            assert not sigma or distance(ours[block], theirs) < 1e-5


@settings(max_examples=5)
@given(
    st.lists(st.integers(1, 2), min_size=5, max_size=9),
    st.sets(st.integers(1, 8)),
    st.sampled_from([Window(2), Window(5), Window(5, 1, True), Window(6, 3), Window(8, 2, True)]),
    st.booleans(),
)
def test_the_static_cache_equals_the_dynamic_one(three_heads, sizes, cuts, window, first_frame):
    dit, conditioning = helpers.load(three_heads), helpers.conditioning(sizes, given=first_frame, cuts=cuts)
    inputs = clip(conditioning, "noisy"), conditioning, clip(conditioning, "clean"), window
    for ours, theirs in zip(rolled_out(dit, *inputs, "graphed"), rolled_out(dit, *inputs), strict=True):
        assert distance(ours, theirs) < 1e-5


def test_a_stream_holds_constant_memory_and_loses_no_precision_far_out(dit):
    conditioning = helpers.conditioning((2,) * 12, batch=1)
    conditioning = replace(conditioning, prompts=(0,) * 12)
    block, results = clip(conditioning, "clean")[:, :, :2], []
    for start in (0, 10**7):
        rollout, held = Rollout(dit, conditioning, KVCache(CacheIndex(Window(6), now=start))), []
        for _ in range(11):
            rollout.commit(block)
            held.append(kv_cache.nbytes([rollout.cache]))
        assert len(set(held[1:])) == 1 and held[0] < held[1]
        results.append(rollout.velocity(block, 0.5))
    assert distance(*results) < 1e-5


@pytest.mark.parametrize(
    ("budget", "area", "given"),
    [
        (0, (4, 6), False),
        (None, (2, 2), True),
        pytest.param(None, (4, 6), False, marks=pytest.mark.exhaustive),
        pytest.param(0, (2, 2), True, marks=pytest.mark.exhaustive),
    ],
)
def test_a_self_rollout_takes_the_gradient_of_each_last_step_on_its_own_cache(dit, budget, area, given):
    conditioning, window, sigmas = helpers.conditioning((2,) * 5, given=given, area=area), Window(5, 1), (1.0, 0.6)
    noises, weights = [clip(conditioning, f"noise {n}", area) for n in range(2)], clip(conditioning, "weights", area)
    dit.set_activation_budget(budget)
    ours = self_rollout(dit, conditioning, window, sigmas, noises)
    assert dit.activation_budget == budget

    dit.set_activation_budget(None)
    rollout, theirs = Rollout(dit, conditioning, KVCache(CacheIndex(window))), []
    for span in conditioning.spans:
        noisy, _ = rollout.few_steps(sigmas, (noise[:, :, span] for noise in noises))
        velocity = Rollout.velocity.__wrapped__(rollout, noisy, sigmas[-1])  # the cached pass, with gradients
        theirs.append(
            rollout.apply_first_frame(schedulers.predict_clean(noisy, velocity, torch.full((2,), sigmas[-1])))
        )
        rollout.commit(theirs[-1].detach())
    theirs = torch.cat(theirs, 2)
    with torch.no_grad():
        assert distance(self_rollout(dit, conditioning, window, sigmas, noises), theirs) < 1e-6
    assert distance(ours, theirs) < 1e-5
    assert distance(gradients(dit, (ours * weights).sum()), gradients(dit, (theirs * weights).sum())) < 1e-5


@settings(max_examples=100)
@given(st.lists(st.integers(1, 3), min_size=2, max_size=12), st.sets(st.integers(1, 11)), st.data())
def test_eviction_keeps_the_sinks_and_fills_the_window_with_the_newest_frames(sizes, cuts, data):
    sink = data.draw(st.integers(0, 4))
    shot_sink = sink > 0 and data.draw(st.booleans())
    window = Window.checked(data.draw(st.integers(2 * sink + 4, 16)), sink, shot_sink, 3)
    index, held, shot, now = CacheIndex(window), [], [], 0
    for block, (size, next_size) in enumerate(pairwise(sizes)):
        new, now = list(range(now, now + size)), now + size
        held, shot = held + new, new[:sink] if shot_sink and block in cuts else shot
        while len(held) + next_size > window.frames:
            held.remove(next(time for time in held if time >= sink and time not in shot))
        index = index.advance(size, next_size, after_cut=block in cuts)
        assert list(index.times) == held
        assert [time + shift for time, shift in zip(held, index.shifts, strict=True)] == [*range(now - len(held), now)]


def test_a_window_must_hold_its_sinks_a_block_and_a_recent_frame():
    assert Window.checked(12, None, False, 3) == Window(12, 3) and Window.checked(6, None, False, 3) == Window(6, 0)
    for frames, sink, shot_sink in ((2, 0, False), (6, 3, False), (9, 3, True), (9, -1, False), (9, 0, True)):
        with pytest.raises(UserError, match=r"--window|--sink"):
            Window.checked(frames, sink, shot_sink, 3)


@pytest.mark.gpu
def test_in_bf16_the_passes_are_as_exact_as_a_plain_one(three_heads):
    exact, rounded = (helpers.load(three_heads, "cuda", dtype) for dtype in (torch.float32, torch.bfloat16))
    conditioning = helpers.conditioning((2, 2, 2), area=(8, 12)).to(torch.device("cuda"))
    noisy, clean, sigma = (
        clip(conditioning, "noisy", (8, 12)).cuda(),
        clip(conditioning, "clean", (8, 12)).cuda(),
        levels(conditioning),
    )

    def errors(fn):
        ours, true = fn(rounded), fn(exact)
        return distance(ours, true), distance(
            gradients(rounded, ours.square().mean()), gradients(exact, true.square().mean())
        )

    plain = errors(lambda dit: dit(noisy, sigma[:, 0], {"text": conditioning.text[:, 0]}))
    forced = errors(lambda dit: forcing.teacher_forced(dit, noisy, sigma, conditioning, clean))
    rolled = errors(lambda dit: self_rollout(dit, conditioning, Window(5, 1), (1.0,), [noisy]))
    assert all(ours <= 2 * limit for found in (forced, rolled) for ours, limit in zip(found, plain, strict=True))
    cached = torch.cat(rolled_out(rounded, noisy, conditioning, clean), 2)
    assert distance(cached, forcing.teacher_forced(exact, noisy, sigma, conditioning, clean)) <= 2 * plain[0]


@pytest.mark.gpu
@pytest.mark.parametrize(("batch", "precision", "full"), [(1, "bf16", True), (2, "bf16", False), (1, "fp8", False)])
def test_a_graphed_pass_equals_an_eager_one(three_heads, batch, precision, full):
    device = torch.device("cuda")
    dit = wan.build(wan.read_spec(str(three_heads)), ModelConfig(full=full))
    dit.configure(device, torch.bfloat16, base_precision=precision)
    for name, parameter in dit.load_weights(device).requires_grad_(False).named_parameters():
        if "lora_B" in name:
            parameter.copy_(0.1 * helpers.noise(*parameter.shape, key=name))
    conditioning = helpers.conditioning((2,) * 7, batch, given=True, cuts=(1, 4), area=(16, 24)).to(device)
    noisy, clean = (clip(conditioning, key, (16, 24)).cuda() for key in ("noisy", "clean"))
    inputs, calls = (noisy, conditioning, clean, Window(5, 1, True)), []
    dit.register_forward_pre_hook(lambda *_: calls.append(None))
    graphed = torch.cat(rolled_out(dit, *inputs, "graphed"), 2)
    assert len(calls) == 2 * 2 + 2  # two blocks fill the window; then one pass warms up, and one is captured
    assert torch.equal(graphed, torch.cat(rolled_out(dit, *inputs, "static"), 2))
    assert torch.equal(graphed, torch.cat(rolled_out(dit, *inputs), 2))
