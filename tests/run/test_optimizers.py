"""A recipe's own optimizer, against the same optimizer in a plain PyTorch loop that is never interrupted."""

import json

import pytest
import torch
from torch import optim

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import Loss, Run
from reeltune.common.run.optimizers import ELEMENTWISE, plan_optimizer
from tests.run import optimizers
from tests.run.optimizers import in_two_groups
from tests.run.test_role import loss_of, setup

slow = pytest.mark.exhaustive
SHAPES = {"a.lora_A.weight": (4, 24), "a.lora_B.weight": (24, 4), "b.lora_A.weight": (4, 48)}
CPU = torch.device("cpu")


def train(flags, more, factory):
    """Returns the trained weights and the last step's stats."""
    cfg, spec = setup(flags, f"--max-grad-norm 0 --warmup-steps 3 {more}")
    with Run(cfg, spec, recipe="test") as run:
        role = run.train("transformer", wan.build(spec, cfg), optimizer=factory)
        for step in filter(None, run.steps()):
            stats = role.update(step, [Loss(loss_of(role.model, step))])
    return {name: p for name, p in role.model.named_parameters() if p.requires_grad}, stats


@pytest.mark.parametrize(
    "factory",
    [
        pytest.param(in_two_groups(optim.Muon, 0.01), id="Muon"),
        pytest.param(in_two_groups(optim.Adafactor, 0.01), id="Adafactor"),
        pytest.param(in_two_groups(optim.SGD, 0.01, momentum=0.9), id="SGD"),
        pytest.param(in_two_groups(optimizers.Prodigy, 0.01), id="Prodigy"),
        pytest.param(in_two_groups(optimizers.Lion, 0.01), id="Lion"),
        pytest.param(lambda named: optimizers.Combined(named.values(), 0.01, share_state=True), id="Combined"),
        *(pytest.param(in_two_groups(kind, 0.01), id=f"default-{kind.__name__}", marks=slow) for kind in ELEMENTWISE),
    ],
)
def test_a_resumed_run_equals_a_plain_loop(flags, factory):
    train(flags, "--steps 2", factory)
    ours, stats = train(flags, "--steps 4", factory)
    assert stats["lr"] == 0.01

    cfg, spec = setup(flags, "")
    reference = wan.build(spec, cfg).load_weights("cpu")
    named = {name: p for name, p in reference.named_parameters() if p.requires_grad}
    optimizer = factory(named)
    schedule = optim.lr_scheduler.LambdaLR(optimizer, lambda done: min(1, (done + 1) / 3))
    for step in range(1, 5):
        optimizer.zero_grad()
        loss_of(reference, step).backward()
        optimizer.step()
        schedule.step()
    exact = type(optimizer) not in ELEMENTWISE  # on flat parameters, vectorised code rounds the last values otherwise
    torch.testing.assert_close(ours, named, rtol=0, atol=0 if exact else 1e-6)


def test_an_optimizer_that_draws_random_numbers_resumes_exactly(flags, tmp_path):
    factory = in_two_groups(optimizers.Noisy, 0.01)
    train(flags, "--steps 1", factory)
    resumed, whole = (train(flags, f"--steps 2 {more}", factory)[0] for more in ("", f"--output {tmp_path}/whole"))
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)


def test_a_resume_takes_new_settings_but_refuses_another_optimizer(flags, tmp_path, monkeypatch):
    train(flags, "--steps 3", in_two_groups(optim.AdamW, 0.01))
    assert train(flags, "--steps 4", in_two_groups(optim.AdamW, 0.5))[1]["lr"] == 0.5
    assert json.loads((tmp_path / "run/checkpoints/step-000004/checkpoint.json").read_text())["format"] == 2
    monkeypatch.setattr(Transformer, "load_weights", None)
    for factory, message in [
        (in_two_groups(optim.Muon, 0.01), "trained transformer with the optimizer AdamW, not Muon"),
        (in_two_groups(optim.AdamW, 0.01, amsgrad=True), "has the AdamW state .* not .*max_exp_avg_sq"),
        (None, "in 2 parameter groups, not 1"),
    ]:
        with pytest.raises(UserError, match=message):
            train(flags, "--steps 5", factory)


def test_rates_that_a_recipe_sets_follow_a_new_lr_on_a_resume(flags):
    def rates(more):
        cfg, spec = setup(flags, more)
        with Run(cfg, spec, recipe="test") as run:
            role = run.train("transformer", wan.build(spec, cfg), optimizer=in_two_groups(optim.AdamW, 1.0))
            role.lr = 0
            role.lr = cfg.lr
            role.optimizer.param_groups[0]["weight_decay"] = cfg.weight_decay
            for step in filter(None, run.steps()):
                role.lr /= 2
                role.update(step, [Loss(loss_of(role.model, step))])
        groups = role.optimizer.param_groups
        return [group["lr"] for group in groups], groups[0]["weight_decay"]

    assert rates("--lr 0.25 --dry-run") == ([0.25, 1], 0.01)
    assert rates("--lr 0.25 --steps 1 --weight-decay 0.1") == ([1 / 8, 1 / 2], 0.1)
    assert rates("--lr 0.5 --steps 2 --weight-decay 0.2") == ([1 / 8, 1 / 2], 0.2)


def plan(factory, sharded_by=None, steps_in_parts=False):
    return plan_optimizer("transformer", factory, SHAPES, CPU, sharded_by, steps_in_parts)


@pytest.mark.parametrize("kind", [*ELEMENTWISE, optimizers.Lion, optimizers.Momentum, optimizers.Counting])
def test_the_trial_lets_elementwise_optimizers_shard(kind):
    unknown = type("Unknown", (kind,), {})
    assert not plan(in_two_groups(unknown, 1e-3), "FSDP2").whole
    assert plan(in_two_groups(unknown, 1e-3)).whole


@pytest.mark.parametrize("lr", [1e-12, 1.0])
@pytest.mark.parametrize(
    "kind",
    [optim.Muon, optim.Adafactor, optimizers.Prodigy, optimizers.Noisy, optimizers.Clipped, optimizers.ScaledByWidth],
)
def test_the_trial_refuses_to_shard_any_other_by_name(kind, lr):
    with pytest.raises(UserError, match=f"{kind.__name__} cannot train transformer under FSDP2.*ddp.yaml"):
        plan(in_two_groups(kind, lr), "FSDP2")


def test_a_count_in_the_groups_is_refused_where_an_update_takes_several_steps():
    with pytest.raises(UserError, match="it changes `k` in each step"):
        plan(in_two_groups(optimizers.Counting, 1e-3), "DeepSpeed", steps_in_parts=True)


@pytest.mark.parametrize(("kind", "nbytes"), [(optim.AdamW, 8), (optim.Muon, 4), (optimizers.Lion, 2), (optim.SGD, 0)])
def test_the_size_of_the_state_is_measured(kind, nbytes):
    assert plan(in_two_groups(kind, 1e-3)).state_bytes == nbytes


class WithAnObject(optimizers.Lion):
    def update(self, p, group):
        self.state[p]["history"] = range(3)


@pytest.mark.parametrize(
    ("factory", "message"),
    [
        (lambda named: optim.SGD(list(named.values())[1:]), "leaves out 1 trained parameters, such as a.lora_A"),
        (lambda named: optim.SGD(torch.nn.Linear(2, 2).parameters()), "must take its parameters from the dict"),
        (lambda named: [optim.SGD(named.values())], "one torch.optim.Optimizer, not a list"),
        (lambda named: optim.LBFGS(named.values()), "failed in a trial .*closure"),
        (lambda named: WithAnObject(named.values(), 1), "may keep only tensors and plain values"),
        (lambda named: optimizers.Combined(named.values(), 1, share_state=False), "Combined would not resume"),
        (lambda named: optimizers.WithHistory(named.values(), 1), "WithHistory would not resume"),
    ],
)
def test_mistakes_are_named(factory, message):
    with pytest.raises(UserError, match=message):
        plan(factory)
