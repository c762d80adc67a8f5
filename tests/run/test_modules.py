"""Plain modules beside the transformer, against a plain PyTorch loop; and what the memory probe leaves behind."""

import copy
import math
import sys

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

from reeltune.common import data, rng
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import Loss, Run, TrainConfig, global_rng, launch
from reeltune.common.run.finished import read_run
from tests import tiny
from tests.launch import compare
from tests.run.test_role import same, setup, snapshot


def make_head(dropout=0.0):
    """It has buffers, a frozen weight and a tied one."""
    width = tiny.CHANNELS
    head = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.BatchNorm1d(width), nn.Dropout(dropout))
    head.append(nn.Linear(width, width))
    head[4].weight = head[0].weight
    head[4].bias.requires_grad_(False)
    return head


def loss_of(dit, head, *key):
    generator = rng.generator(*key)
    latents = torch.randn(1, tiny.CHANNELS, 2, 4, 4, generator=generator)
    velocity = dit(latents, torch.full((1,), 0.5), {"text": torch.randn(1, 3, tiny.TEXT_WIDTH, generator=generator)})
    return (head(velocity[0].flatten(1).T) - latents[0].flatten(1).T).square().mean()


@pytest.fixture
def start(flags):
    """Opens a run, and gives it with a transformer that is not loaded yet."""

    def start(more=""):
        cfg, spec = setup(flags, more)
        return Run(cfg, spec, recipe="test"), wan.build(spec, cfg)

    return start


def test_one_backward_pass_steps_both_as_a_plain_loop_does(start):
    run, model = start("--steps 3 --grad-accum 2 --max-grad-norm 0.05 --ema-decay 0.5 --eps 1e-4")
    references = [start()[1].load_weights("cpu"), make_head()]
    weights = [[p for p in module.parameters() if p.requires_grad] for module in references]
    optimizers = [torch.optim.AdamW(weights[0], 0.01, eps=1e-4), torch.optim.SGD(weights[1], 0.1)]
    average = copy.deepcopy(references[1])
    with run:
        role = run.train("transformer", model)
        head = run.train("head", copy.deepcopy(average), optimizer=lambda named: torch.optim.SGD(named.values(), 0.1))
        for step in filter(None, run.steps()):
            losses = (Loss(loss_of(role.model, head.model, step, part)) for part in range(2))
            stats = role.update(step, losses, also=[head])

            (sum(loss_of(*references, step, part) for part in range(2)) / 2).backward()
            norms = [nn.utils.clip_grad_norm_(group, 0.05).item() for group in weights]
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
            for averaged, live in zip(average.parameters(), references[1].parameters(), strict=True):
                averaged.detach().lerp_(live.detach(), 0.5)
            assert [stats["grad_norm"], stats["head_grad_norm"]] == pytest.approx(norms, rel=1e-4)
        with head.evaluating():
            assert not head.model[2].training
    assert head.model[2].training and head.updates == 3
    torch.testing.assert_close([p for p in role.model.parameters() if p.requires_grad], weights[0])
    torch.testing.assert_close(head.model.state_dict(), references[1].state_dict())

    exported = average.state_dict() | dict(references[1].named_buffers())
    torch.testing.assert_close(load_file(run.folder / "extras" / "head.safetensors"), exported)
    for folder in (run.folder, compare.checkpoints(run.folder)[-1]):
        torch.testing.assert_close(read_run(folder).load_extra("head", make_head()).state_dict(), exported)
    assert all("lora_" in key for key in load_file(run.folder / "lora" / "pytorch_lora_weights.safetensors"))
    for name, module, message in (("tail", make_head(), "no extras/tail"), ("head", nn.Linear(1, 1), "does not fit")):
        with pytest.raises(UserError, match=message):
            read_run(run.folder).load_extra(name, module)


def test_initial_values_and_dropout_follow_the_seed_and_a_resume_is_exact(start, tmp_path):
    def train(name, more):
        run, model = start(f"--output {tmp_path / name} --ema-decay 0.5 {more}")
        outside = torch.get_rng_state()
        with run:
            role, head = run.train("transformer", model), run.train("head", make_head(dropout=0.5))
            initial = head.model[0].weight.clone()
            for step in filter(None, run.steps()):
                role.update(step, (Loss(loss_of(role.model, head.model, step)) for _ in range(1)), also=[head])
        assert torch.equal(torch.get_rng_state(), outside)
        torch.rand(1)
        return initial, head.model.state_dict()

    train("cut", "--steps 1")
    whole = train("whole", "--steps 3")
    torch.testing.assert_close(train("cut", "--steps 3"), whole, rtol=0, atol=0)
    compare.assert_identical(tmp_path / "cut", tmp_path / "whole")
    assert not torch.equal(train("other", "--steps 1 --seed 1")[0], whole[0])


def test_a_recipes_own_seed_reaches_its_loop(start):
    run, _ = start("--steps 1")
    with run:
        torch.manual_seed(7)
        run.train("head", nn.ParameterList([torch.zeros(2)]))
        drawn = [torch.rand(3) for _ in run.steps()]
    assert torch.equal(drawn[0], torch.rand(3, generator=torch.Generator().manual_seed(7)))
    assert not read_run(run.folder).has_weights and list(read_run(run.folder).extras) == ["head"]


def test_a_module_built_before_the_run_and_noise_in_the_loop_follow_the_seed(flags, tmp_path, monkeypatch):
    def main(cfg):
        module = nn.Linear(2, 2)
        drawn["weight"] = module.weight.clone()
        with Run(cfg, wan.read_spec(cfg.model), recipe="test") as run:
            run.train("head", module)
            drawn.update({step: torch.rand(2) for step in run.steps()})

    found, drawn = [], {}
    for index, more in enumerate(["--steps 1", "", f"--output {tmp_path}/whole", f"--output {tmp_path}/1 --seed 1"]):
        global_rng.seed_default(torch.device("cpu"), "a new process", index, force=True)
        monkeypatch.setattr(sys, "argv", f"recipe.py {flags} {more}".split())
        launch(main, TrainConfig)
        found.append(dict(drawn))
    _, resumed, whole, other = found
    torch.testing.assert_close(resumed, whole, rtol=0, atol=0)
    assert not torch.equal(whole[1], whole[2]) and not any(torch.equal(whole[key], other[key]) for key in whole)


def test_a_weight_whose_data_is_assigned_goes_on_training(start):
    run, _ = start("--steps 3 --max-grad-norm 0 --ema-decay 0.5")
    with run:
        module = nn.ParameterDict({"other": torch.ones(2), "scale": torch.tensor(9.0)})
        head = run.train("head", module, optimizer=lambda named: torch.optim.SGD(named.values(), 1.0))
        module.scale.data = torch.tensor(8.0)
        for step in filter(None, run.steps()):
            head.update(step, [Loss(module.scale * 1)])
            module.scale.data = module.scale.data.clamp(max=5)  # as CLIP bounds its temperature
    assert module.scale == 3
    assert load_file(run.folder / "extras" / "head.safetensors")["scale"] == ((8 + 7) / 4 + 4 / 2 + 3) / 2


def test_a_module_attached_after_loading_is_refused(start):
    run, model = start()
    with run, pytest.raises(UserError, match="projection was attached to transformer"):
        run.train("transformer", model).model.projection = nn.Linear(4, 2)
        next(run.steps())


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_non_finite_gradient_in_either_skips_both(start, culprit):
    run, model = start()
    with run:
        roles = role, head = run.train("transformer", model), run.train("head", make_head())
        role.update(1, [Loss(loss_of(role.model, head.model, 1))], also=[head])
        before, buffers = [snapshot(r) for r in roles], [buffer.clone() for buffer in head.model.buffers()]
        next(p for p in roles[culprit].model.parameters() if p.requires_grad).register_hook(lambda g: g * math.nan)
        stats = role.update(2, (Loss(loss_of(role.model, head.model, 2)) for _ in range(1)), also=[head])
    assert stats["skipped"] and math.isfinite(stats[("head_grad_norm", "grad_norm")[culprit]])
    assert all(same(snapshot(r), state) and r.updates == 1 for r, state in zip(roles, before, strict=True))
    assert same(head.model.buffers(), buffers)


def test_gradients_that_no_optimizer_would_use_are_refused(start):
    run, model = start()
    with run:
        role, head = run.train("transformer", model), run.train("head", make_head())

        def losses():
            return [Loss(loss_of(role.model, head.model, 1))]

        with pytest.raises(UserError, match=r"call its update with also=\[head\]"):
            head.update(1, losses())
        for wrong in (role, head, head.model):
            with pytest.raises(UserError, match="`also` takes the roles of other plain modules"):
                head.update(1, losses(), also=[wrong])

        head.model.requires_grad_(False)  # a discriminator, while the generator trains
        role.update(1, losses())
        head.model.requires_grad_(True)
        head.update(1, [Loss(head.model(torch.eye(tiny.CHANNELS)).square().mean())])
        assert (role.updates, head.updates) == (1, 1)
        with pytest.raises(UserError, match=r"gives gradients to head, .* pass also=\[head\]"):
            role.update(2, losses())


def test_mistakes_are_refused_in_a_dry_run_too(start, capsys):
    run, model = start("--dry-run")
    with run:
        head = run.train("head", layer := nn.Linear(4, 2))
        assert head.model is layer and "head: 10 parameters train with AdamW" in capsys.readouterr().out
        for name, module, options, message in [
            ("head", nn.Linear(4, 2), {}, "name head twice"),
            ("../head", nn.Linear(4, 2), {}, "only letters"),
            ("other", nn.Sequential(layer), {}, "shares 0.weight with head"),
            ("other", nn.ReLU(), {}, "run.frozen"),
            ("other", nn.LazyLinear(2), {}, "lazy or meta"),
            ("other", nn.Sequential(model), {}, "contains a transformer"),
            ("other", nn.Linear(4, 2), {"adapter": "default"}, "transformers only"),
            ("other", nn.Linear(4, 2), {"lr": 1.0, "optimizer": print}, "both `optimizer` and `lr`"),
        ]:
            with pytest.raises(UserError, match=message):
                run.train(name, module, **options)
        model.projection = nn.Linear(4, 2)
        with pytest.raises(UserError, match=r'projection was attached to transformer.*run.train\("name", module\)'):
            run.train("transformer", model)
        assert list(run.steps()) == []


class Total:
    def __init__(self):
        self.value = torch.zeros(())

    def state(self):
        return {"value": self.value}

    def restore(self, state):
        self.value = state["value"]


def test_the_memory_probe_runs_on_a_cpu_says_so_and_leaves_no_trace(start, tmp_path, capsys):
    def train(name, steps, **options):
        run, model = start(f"--output {tmp_path / name} --steps {steps} --ema-decay 0.5")
        visited = []
        with run:
            clips = data.prepare(run.cfg, wan.Encoder(run.spec), run.world)
            role, head = run.train("transformer", model), run.train("head", make_head())
            run.keep("total", total := Total())
            for step in filter(None, run.steps(clips, **options)):
                visited.append((step, run.probing, role.probing, clips.probing))
                total.value += role.update(step, [Loss(loss_of(role.model, head.model, step))], also=[head])["loss"]
        return visited, (total.value, head.model.state_dict())

    wanted = train("unprobed", 2, probe_steps=())[1]
    assert "Memory probe" not in capsys.readouterr().out
    assert train("probed", 1)[0] == [(1, True, True, True), (1, False, False, False)]
    assert "Memory probe: ran the loop for step 1" in capsys.readouterr().out
    visited, found = train("probed", 2)
    assert [step for step, *_ in visited] == [1, 2]
    torch.testing.assert_close(found, wanted, rtol=0, atol=0)
    compare.assert_identical(tmp_path / "probed", tmp_path / "unprobed")
