"""The update, against a plain PyTorch loop."""

import warnings

import pytest
import torch
from torch.optim.swa_utils import get_ema_multi_avg_fn

from reeltune.common import rng
from reeltune.common.distributed import backend, ddp
from reeltune.common.models import lora, wan
from reeltune.common.run import Loss, Run, TrainConfig, cli
from tests import tiny


def setup(flags, more):
    cfg = cli.parse(TrainConfig, f"{flags} {more}".split())
    spec = wan.read_spec(cfg.model, None)
    return cfg.for_model(spec), spec


def loss_of(dit, *key, **options):
    generator = rng.generator(*key)
    latents, target = torch.randn(2, 1, tiny.CHANNELS, 2, 4, 4, generator=generator)
    text = torch.randn(1, 3, tiny.TEXT_WIDTH, generator=generator)
    return (dit(latents, torch.rand(1, generator=generator), {"text": text}, **options) - target).square().mean()


def snapshot(role):
    return [values.clone() for _, _, values in role.state()]


def same(first, second):
    first, second = list(first), list(second)
    return len(first) == len(second) and all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("more", ["--max-grad-norm 0.02", "--max-grad-norm 0 --full --eps 1e-4"])
def test_updates_equal_a_plain_loop(flags, more):
    more += (
        " --steps 5 --grad-accum 3 --warmup-steps 2 --betas 0.8 0.9 --weight-decay 0.3 --ema-decay 0.7 --ema-start 2"
    )
    cfg, spec = setup(flags, more)
    reference = wan.build(spec, cfg).load_weights("cpu")
    weights = [p for p in reference.parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(weights, betas=(0.8, 0.9), eps=cfg.eps, weight_decay=0.3)

    with Run(cfg, spec, recipe="test") as run:
        role = run.train("transformer", wan.build(spec, cfg))
        for step in filter(None, run.steps()):
            stats = role.update(step, (Loss(loss_of(role.model, step, part)) for part in range(3)))

            optimizer.zero_grad()
            loss = sum(loss_of(reference, step, part) for part in range(3)) / 3
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(weights, cfg.max_grad_norm or float("inf"))
            assert norm > cfg.max_grad_norm
            optimizer.param_groups[0]["lr"] = lr = 0.005 if step == 1 else 0.01
            optimizer.step()
            if step <= 2:
                average = [p.detach().clone() for p in weights]
            else:
                get_ema_multi_avg_fn(0.7)(average, [p.detach() for p in weights], None)
            assert stats == pytest.approx({"loss": loss.item(), "grad_norm": norm.item(), "lr": lr}, rel=1e-5)

        ours, before = [p for p in role.model.parameters() if p.requires_grad], snapshot(role)
        torch.testing.assert_close(ours, weights)
        with role.evaluating():
            assert not torch.is_grad_enabled()
            torch.testing.assert_close(ours, average)
        assert same(snapshot(role), before) and role.updates == 5


def test_two_adapters_share_a_base_and_the_idle_one_does_not_move(flags):
    cfg, spec = setup(flags, "--steps 4 --ema-decay 0.5 --memory-gb 1e-6")
    model = lora.make_trainable(wan.build(spec, cfg), cfg, "critic")
    with Run(cfg, spec, recipe="test") as run:
        roles = {
            "default": run.train("student", model, adapter="default"),
            "critic": run.train("critic", model, adapter="critic", lr=0.5, ema_decay=0, export=False),
        }
        assert roles["default"].model is roles["critic"].model is run.frozen("teacher", model)
        base = {p: p.clone() for name, p in model.named_parameters() if "lora_" not in name}
        for step in filter(None, run.steps()):
            adapter, other = ("default", "critic") if step == 3 else ("critic", "default")
            busy, idle = snapshot(roles[adapter]), snapshot(roles[other])
            # Both adapters act, so the idle one gets a gradient too. It must be dropped.
            stats = roles[adapter].update(step, [Loss(loss_of(model, step, adapters=(adapter, other)))])
            assert stats["lr"] == (0.5 if adapter == "critic" else 0.01)
            assert same(snapshot(roles[other]), idle) and not same(snapshot(roles[adapter]), busy)
            assert all(p.grad is None for p in model.parameters())
    assert (roles["default"].updates, roles["critic"].updates) == (1, 3)
    assert all(torch.equal(p, before) and not p.requires_grad for p, before in base.items())


def test_the_wrong_number_of_micro_batches_is_a_bug_not_a_smaller_step(flags):
    cfg, spec = setup(flags, "--grad-accum 2")
    with Run(cfg, spec, recipe="test") as run:
        role = run.train("transformer", wan.build(spec, cfg))
        with pytest.raises(ValueError, match="shorter"):
            role.update(1, [Loss(loss_of(role.model, 1))])


@pytest.mark.gpu
def test_a_step_waits_for_the_gpu_once(flags):
    cfg, spec = setup(flags, "--steps 3 --grad-accum 2 --ema-decay 0.5")
    with Run(cfg, spec, recipe="test") as run:
        role = run.train("transformer", wan.build(spec, cfg))
        for step in filter(None, run.steps()):
            value = sum(p.square().sum() for p in role.model.parameters() if p.requires_grad)
            wanted = 1.5 * value.item()
            losses = (
                Loss(n * sum(p.square().sum() for p in role.model.parameters() if p.requires_grad)) for n in (1, 2)
            )
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                torch.cuda.set_sync_debug_mode("warn")
                try:
                    run.log(step, stats := role.update(step, losses))
                finally:
                    torch.cuda.set_sync_debug_mode("default")
            assert sum("called a synchronizing" in str(warning.message) for warning in caught) == 1
            assert stats["loss"] == pytest.approx(wanted)


@pytest.mark.parametrize("bucket", [pytest.param(1, marks=pytest.mark.exhaustive), 300, 2**25])
def test_two_roles_over_the_same_weights_both_move_the_model_whatever_the_bucket(flags, monkeypatch, bucket):
    monkeypatch.setattr(ddp, "BUCKET", bucket)
    cfg, spec = setup(flags, "--max-grad-norm 0 --weight-decay 0")
    with Run(cfg, spec, recipe="test") as run:
        model = wan.build(spec, cfg)
        roles = [run.train(name, model) for name in ("first", "second")]
        weights = [p for p in model.parameters() if p.requires_grad]
        assert (len(roles[0].weights.flats) == 1) == (bucket == 2**25)
        for role in roles:
            wanted = [p.detach() - cfg.lr for p in weights]  # Adam's first step is the rate times the gradient's sign
            role.update(1, [Loss(sum(p.sum() for p in weights))])
            torch.testing.assert_close(weights, wanted)


def test_the_norm_of_millions_of_values_is_exact_on_a_cpu():
    generator = rng.generator(0)
    grad = torch.randn(2**22, generator=generator) * torch.rand(2**22, generator=generator) ** 4
    assert backend._square_norm([grad]).item() == pytest.approx(grad.double().square().sum().item(), rel=1e-6)
