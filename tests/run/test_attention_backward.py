"""--attention-backward in a run. The tiny clips have 12 tokens, so each token is a tile."""

import math
import runpy
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from benchmarks.small_tiles import tiles_of
from reeltune.common import rng
from reeltune.common.attention.sampled import SampledBackward
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.run import attention_backward
from reeltune.common.run.attention_backward import AttentionBackward, Replay
from tests import tiny, tiny_hunyuan
from tests.launch import compare

RECIPES = Path(__file__).parents[2] / "recipes"
CPU = torch.device("cpu")


@pytest.fixture
def small_tiles():
    with tiles_of(1):
        yield


def column(folder, name):
    return [line[name] for line in compare.metrics(folder) if name in line]


def gradient(folder, role="transformer"):
    return compare.state(compare.checkpoints(folder)[-1])[role, "exp_avg"]


def apart(ours, theirs, role="transformer"):
    return compare.distance(gradient(ours, role), gradient(theirs, role), gradient(theirs, role))


@pytest.mark.parametrize("family", ["wan", "hunyuan"])
def test_the_loss_is_exact_and_the_draws_follow_the_slot_in_any_batch(train, small_tiles, tmp_path, family, capsys):
    recipe = runpy.run_path(str(RECIPES / f"{family}_lora.py"))
    flags = f"--model {tiny_hunyuan.hunyuan_folder(tmp_path / 'model')}" if family == "hunyuan" else ""

    def run(name, more):
        return train(f"{flags} --steps 1 --output {tmp_path / name} {more}", recipe)

    exact = run("exact", "--batch-size 4")
    together = run("together", "--batch-size 4 --attention-backward 0.25")  # captions of four lengths, unsorted
    one_by_one = run("one-by-one", "--grad-accum 4 --attention-backward 0.25 --memory-plan lean")
    assert column(together, "loss") == pytest.approx(column(exact, "loss"), rel=1e-6)
    assert apart(together, exact) > 0.01 and apart(one_by_one, together) < 1e-5
    assert column(together, "attention_share") == [0.25] and not column(exact, "attention_share")
    assert capsys.readouterr().out.count("the attention backward samples 0.25 of the tile pairs") == 2


def test_every_step_slot_block_head_and_pass_has_its_own_draws():
    setting, rows = SampledBackward(), []
    for step in (1, 2):
        with setting.micro_batch(0.25, (0, step)):
            rows += [setting.draw((2, 3, 4, 8), (4, 16, 16), torch.float32, CPU).flatten(0, 2) for _ in range(2)]
    assert len(torch.cat(rows).unique(dim=0)) == 4 * 2 * 3 * 4
    assert setting.draw((2, 3, 4, 8), (4, 16, 16), torch.float32, CPU) is None  # outside of an update


def test_distillation_samples_both_roles_and_auto_measures_each(train, small_tiles, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(attention_backward, "BATCHES", 2)
    monkeypatch.setattr(attention_backward, "LIMIT", 1e9)
    recipe = runpy.run_path(str(RECIPES / "dmd_distill.py"))
    run = train("--attention-backward auto --generator-every 2 --steps 6", recipe)
    assert [share < 1 for share in column(run, "attention_share")] == [False] * 2 + [True] * 4
    assert [share < 1 for share in column(run, "generator_attention_share")] == [False, False, True]
    assert compare.updates(compare.checkpoints(run)[-1]) == {"student": 3, "critic": 6}
    assert capsys.readouterr().out.count("Added variance") == 2


def test_measuring_changes_nothing_and_a_share_that_adds_too_much_is_refused(
    train, small_tiles, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(attention_backward, "LIMIT", 1e-9)
    flags = "--steps 5 --eval-every 2 --ema-decay 0.5"
    auto, exact = train(f"{flags} --attention-backward auto"), train(f"{flags} --output {tmp_path / 'exact'}")
    assert "stays exact. Added variance: " in capsys.readouterr().out
    assert column(auto, "train_clips_loss") == column(exact, "train_clips_loss") and apart(auto, exact) == 0
    assert column(auto, "step") == [1, 2, 3, 4, 5]


def test_a_resume_keeps_the_choice_and_the_measurement_that_is_due(train, small_tiles, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(attention_backward, "BATCHES", 2)
    monkeypatch.setattr(attention_backward, "INTERVALS", (3, 100))
    monkeypatch.setattr(attention_backward, "LIMIT", 1e9)
    whole = train(f"--attention-backward auto --steps 7 --output {tmp_path / 'whole'}")
    for steps in (2, 5, 7):
        resumed = train(f"--attention-backward auto --steps {steps}")
    assert compare.metrics(resumed) == compare.metrics(whole) and apart(resumed, whole) == 0
    assert column(whole, "attention_share") == [1, 1, 0.25, 0.25, 0.25, 0.25, 0.125]
    assert len(set(column(whole, "added_variance"))) == 3


def test_a_replay_reads_the_true_gradient_although_it_is_clipped(train, small_tiles, monkeypatch):
    record, pairs = Replay.record, []

    def checked(replay, backend, weights, total):
        true = torch.cat([backend.parameters[shard.name].grad.flatten() for shard in weights.shards])
        norm = record(replay, backend, weights, total)
        pairs.append((replay.gradient, true))
        return norm

    monkeypatch.setattr(Replay, "record", checked)
    monkeypatch.setattr(attention_backward, "BATCHES", 2)
    train("--attention-backward auto --steps 3 --max-grad-norm 1e-4")
    assert len(pairs) >= 4
    for read, true in pairs:
        torch.testing.assert_close(read, true, rtol=1e-5, atol=0)


def simulated(added, steps=1000):
    """auto's choice at each step and its number of replays, if a share's added variance is `added(share, step)`."""
    setting, choices, replays = SampledBackward(), [], 0
    auto = AttentionBackward("role", SimpleNamespace(attention_backward="auto"), World.single(CPU), setting)
    for step in range(1, steps + 1):
        for replay in auto.measure(step - 1):
            exact = 5 + torch.randn(20_000, generator=rng.generator(replay.step))
            noise = torch.randn(20_000, generator=rng.generator(replay.step, replay.share, replay.draw))
            replay.gradient, replays = exact + math.sqrt(added(replay.share, step)) * noise, replays + 1
        choices.append((auto.choice.share, auto.choice.variance))
        auto.after_update(step, step)
    return choices, replays


AT_HALF = {0.01: 0.125, 0.02: 0.25, 0.09: 0.5, 0.12: 1.0, math.nan: 1.0}
"""By the added variance at 0.5, the smallest share within the limit if the variance goes with 1 / share - 1."""


@pytest.mark.parametrize("early", AT_HALF)
@pytest.mark.parametrize("late", AT_HALF)
def test_auto_reaches_the_smallest_share_within_the_limit_and_replays_under_3_percent(early, late):
    def added(share, step):
        return (early if step < 100 else late) * (1 / share - 1)

    choices, _ = simulated(added, 1200)
    share, variance = choices[-1]
    assert share == AT_HALF[late] and variance == pytest.approx(added(share, 1200) if share < 1 else 0, rel=0.05)
    assert choices[4][0] == max(AT_HALF[early], 0.25) and choices[200][0] >= share
    assert simulated(added)[1] < 30


def test_auto_never_takes_a_share_that_only_suits_the_first_steps():
    early, late = {0.125: 0.059, 0.25: 0.007}, {0.125: 0.125, 0.25: 0.029}  # as on the toy
    choices, replays = simulated(lambda share, step: (early if step < 100 else late)[share])
    assert {share for share, _ in choices[4:]} == {0.25} and replays == 20


def test_auto_stays_exact_on_stills_and_small_clips_and_says_so(train, tmp_path, capsys):
    flags = f"--data {tiny.clip_folder(tmp_path / 'clips', count=1, size=80)} --height 80 --width 80"  # two tiles
    assert column(train(f"{flags} --attention-backward auto"), "attention_share") == [1, 1]
    assert capsys.readouterr().out.count("stays exact in steps like this one: attention is cheap on stills") == 1
    assert column(train(f"{flags} --attention-backward 0.5 --steps 3"), "attention_share") == [1, 1, 0.5]
    assert "--attention-backward 0.5 saves no time here" in capsys.readouterr().err


@pytest.mark.parametrize("share", ["0", "25", "nan"])
def test_a_share_out_of_range_is_refused(train, share):
    with pytest.raises(UserError, match=r"--attention-backward is .* above 0 and at most 1"):
        train(f"--attention-backward {share}")


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["wan", "hunyuan"])
def test_on_the_kernels_every_memory_plan_and_cuda_graphs_train_alike(train, tmp_path, family, monkeypatch):
    monkeypatch.setattr("reeltune.kernels.sampled_backward.gradients_reference", None)
    recipe = runpy.run_path(str(RECIPES / f"{family}_lora.py"))
    config = {"attention_head_dim": 64, "num_layers": 4}
    if family == "wan":
        model = tiny.wan_folder(tmp_path / "model", **config)
    else:
        model = tiny_hunyuan.hunyuan_folder(tmp_path / "model", rope_axes_dim=(16, 24, 24), **config)
    data = tiny.clip_folder(tmp_path / "clips", count=2, size=208)
    flags = f"--model {model} --data {data} --height 208 --width 208 --steps 4 --lr 1e-3 --batch-size 2"

    def run(plan, share=0.125):
        more = f"--memory-plan {plan} --attention-backward {share} --output {tmp_path / f'{plan}-{share}'}"
        return train(f"{flags} {more}", recipe)

    kept = run("keep")
    noise = apart(run("keep", "exact"), kept)
    distances = {plan: apart(run(plan), kept) for plan in ("auto", "recompute", "stream", "lean")}
    print(f"from the exact gradient: {noise:.4f}; between plans: {distances}")
    assert max(distances.values()) < noise / 2


@pytest.mark.gpu
def test_on_the_kernels_auto_samples_a_clip_of_enough_tiles(train, tmp_path, capsys):
    model, data = (
        tiny.wan_folder(tmp_path / "model", attention_head_dim=64),
        tiny.clip_folder(tmp_path / "clips", size=736),
    )
    run = train(f"--model {model} --data {data} --height 736 --width 736 --steps 8 --attention-backward auto")
    shares, variances = column(run, "attention_share"), column(run, "added_variance")
    assert shares[:4] == [1] * 4 and shares[-1] < 1 and 0 <= variances[-1] <= 0.1
    assert f"samples {shares[-1]:g} of the tile pairs. Added variance" in capsys.readouterr().out
