"""--optimizer, against its package's own class in a plain loop that is never interrupted."""

import sys

import pytest
import torch

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import FineTuneConfig, Loss, Run, cli

gpu, slow = pytest.mark.gpu, pytest.mark.exhaustive


def prodigy(parameters):
    options = {"weight_decay": 0.01, "safeguard_warmup": True, "use_bias_correction": True}
    return pytest.importorskip("prodigyopt").Prodigy(parameters, lr=1.0, **options)


def adamw8bit(parameters):
    return pytest.importorskip("bitsandbytes").optim.AdamW8bit(parameters, lr=1e-2, weight_decay=0.01)


def muon(parameters):
    return torch.optim.Muon(parameters, lr=1e-2, weight_decay=0.01, adjust_lr_fn="match_rms_adamw")


def configure(flags, more):
    cfg = cli.parse(FineTuneConfig, f"{flags} --max-grad-norm 0 --rank 160 {more}".split())  # fills 8-bit blocks
    spec = wan.read_spec(cfg.model, None)
    return cfg.for_model(spec), spec


def train(flags, more):
    cfg, spec = configure(flags, more)
    with Run(cfg, spec, recipe="test") as run:
        role = run.train("transformer", wan.build(spec, cfg))
        for step in filter(None, run.steps()):
            role.update(
                step, [Loss(sum((p - step).square().sum() for p in role.model.parameters() if p.requires_grad))]
            )
    return role


@pytest.mark.parametrize(
    ("more", "reference"),
    [
        ("--optimizer prodigy --lr 1", prodigy),
        ("--optimizer muon", muon),
        pytest.param("--optimizer adamw8bit", adamw8bit, marks=slow),
        pytest.param("--optimizer prodigy --lr 1", prodigy, marks=gpu),
        pytest.param("--optimizer adamw8bit", adamw8bit, marks=gpu),
    ],
)
def test_a_resumed_run_equals_a_plain_loop(flags, more, reference):
    reference([torch.zeros(1, 1)])  # skips without the package
    train(flags, f"{more} --steps 10")
    role = train(flags, f"{more} --steps 20")
    ours = {name: p for name, p in role.model.named_parameters() if p.requires_grad}

    cfg, spec = configure(flags, more)
    model = wan.build(spec, cfg).load_weights(role.weights.flats[0].device)
    named = {name: p for name, p in model.named_parameters() if p.requires_grad}
    optimizer = reference(named.values())
    for step in range(1, 21):
        optimizer.zero_grad()
        sum((p - step).square().sum() for p in named.values()).backward()
        optimizer.step()
    torch.testing.assert_close(ours, named, rtol=0, atol=0)
    if reference is adamw8bit:
        assert any(state["state1"].dtype == torch.uint8 for state in role.optimizer.state.values())
    elif reference is prodigy:
        assert role.optimizer.param_groups[0]["d"] == optimizer.param_groups[0]["d"] > 1e-6


def test_beside_muon_a_plain_module_gets_adamw(flags):
    cfg, spec = configure(flags, "--optimizer muon --steps 1")
    with Run(cfg, spec, recipe="test") as run:
        roles = run.train("transformer", wan.build(spec, cfg)), run.train("head", torch.nn.Linear(8, 1))
    assert [type(role.optimizer) for role in roles] == [torch.optim.Muon, torch.optim.AdamW]


def test_muon_refuses_a_full_fine_tune(tiny_wan):
    with pytest.raises(UserError, match="Leave out --full"):
        FineTuneConfig(optimizer="muon", full=True).for_model(wan.read_spec(str(tiny_wan), None))


def test_prodigy_gets_its_own_rate_and_a_missing_package_is_named(tiny_wan, monkeypatch):
    pytest.importorskip("prodigyopt")
    spec = wan.read_spec(str(tiny_wan), None)
    assert cli.parse(FineTuneConfig, ["--optimizer=prodigy"]).for_model(spec).lr == 1
    with pytest.raises(UserError, match="Pass --lr 1"):
        cli.parse(FineTuneConfig, ["--optimizer=prodigy", "--lr=1e-4"]).for_model(spec)
    monkeypatch.setitem(sys.modules, "prodigyopt", None)
    with pytest.raises(UserError, match="pip install prodigyopt"):
        FineTuneConfig(optimizer="prodigy").for_model(spec)
