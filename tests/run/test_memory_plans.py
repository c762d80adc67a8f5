"""Memory plans and the memory probe, through whole recipes."""

import math
import re

import pytest

from benchmarks import full_size
from recipes import dmd_distill, wan22_moe_low_high_noise, wan_lora
from reeltune.common.memory import devices, offload
from reeltune.common.models import wan
from reeltune.common.run import Role, cli
from tests import tiny
from tests.launch import compare, faults

FLAGS = """--height 32 --width 32 --frames 9 --rank 4 --lr 5e-3 --ema-decay 0.5 --eval-every 2 --save-every 2
--keep-checkpoints 0 --precision fp32"""
SLOW = pytest.mark.exhaustive
RECIPES = [
    (wan_lora, ""),
    pytest.param(dmd_distill, "--generator-every 2", marks=SLOW),
    pytest.param(wan22_moe_low_high_noise, "--switch-every 1", marks=SLOW),
]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.wan_folder(tmp_path_factory.mktemp("deep"), num_layers=4)


@pytest.fixture
def go(deep, clips, tmp_path):
    (tmp_path / "prompts.json").write_text('{"data": [{"caption": "a ball", "num_inference_steps": 2}]}')

    def go(recipe, name, flags):
        paths = f"--model {deep} --data {clips} --output {tmp_path / name} --prompts {tmp_path}/prompts.json"
        recipe.main(cli.parse(recipe.Config, f"{paths} {FLAGS} {flags}".split()))
        return tmp_path / name

    return go


@pytest.mark.parametrize("recipe, flags", RECIPES)
def test_neither_the_leanest_plan_nor_the_probe_changes_a_run(go, recipe, flags, monkeypatch, capsys):
    with monkeypatch.context() as patch:
        faults.without_probe(patch)
        plain = go(recipe, "plain", f"{flags} --steps 4")

    probed, update = set(), Role.update

    def watched_update(role, *args, **options):
        if role.probing:
            probed.add(role.name)
        return update(role, *args, **options)

    monkeypatch.setattr(Role, "update", watched_update)
    go(recipe, "lean", f"{flags} --steps 2 --memory-plan stream --sample-every 0")
    lean = go(recipe, "lean", f"{flags} --steps 4 --memory-plan lean")
    assert probed == compare.updates(compare.checkpoints(lean)[-1]).keys()
    assert re.search("Memory plan lean: .* 8 chunks; 4 of 4 blocks streamed", capsys.readouterr().out)

    for path in (plain / "samples" / "step-000000").iterdir():  # which the first half was told not to make
        path.unlink()
    compare.assert_same_training(lean, plain)
    assert [path.name for path in compare.checkpoints(lean)] == ["step-000002", "step-000004"]


@pytest.fixture
def dry_run(tiny_wan, tmp_path, monkeypatch, capsys):
    """The mode, the summary and the GPU's GiB of the plan for a released model on a GPU of some size."""
    data = tiny.clip_folder(tmp_path / "clips", count=1, frames=81)

    def dry_run(model, gib, flags="", recipe=wan_lora):
        folder = full_size.write_configs(model, tmp_path / model)
        for part in {"tokenizer", "text_encoder"} - {path.name for path in folder.iterdir()}:
            (folder / part).symlink_to(tiny_wan / part)
        weights = full_size.random_weights(wan.WanTransformer.meta_model(wan.read_spec(str(folder))), None)
        monkeypatch.setattr("reeltune.common.models.transformer.open_files", lambda *_: weights)
        monkeypatch.setattr(devices, "host_limit", lambda: 64 * devices.GIB)
        monkeypatch.setattr(devices, "limit", lambda _: gib * devices.GIB)
        flags += f" --model {folder} --data {data} --output {tmp_path}/run --dry-run --precision bf16 --memory-gb {gib}"
        recipe.main(cli.parse(recipe.Config, flags.split()))
        plan = re.search(r"Memory plan (\w+): (.*) about ([\d.]+) GiB of GPU", capsys.readouterr().out)
        return plan[1], plan[2], float(plan[3])

    return dry_run


@pytest.mark.parametrize(
    "gib, mode",
    [
        (15, "stream"),
        *(pytest.param(*row, marks=SLOW) for row in [(75, "keep"), (47, "offload"), (23, "stream"), (12, "lean")]),
    ],
)
def test_a_dry_run_plans_wan_14b_for_a_gpu_of_that_size(dry_run, gib, mode):
    found, _, estimate = dry_run("wan-14b", gib)
    assert found == mode and 0.8 * gib < estimate < gib


def test_the_estimate_for_all_weights_is_near_the_measured_peak(dry_run):
    """On an H200, each of two data-parallel ranks peaked at 29.0 GiB."""
    assert dry_run("wan-1.3b", 70, "--full --memory-plan recompute")[2] == pytest.approx(29.0, rel=0.1)


@pytest.mark.parametrize("gib, turns", [(75, True), pytest.param(139, False, marks=SLOW)])
def test_experts_share_a_gpu_that_holds_both(dry_run, gib, turns):
    mode, summary, _ = dry_run("wan-14b", gib, recipe=wan22_moe_low_high_noise)
    assert (mode, "take turns" in summary) == ("keep", turns)


def test_frozen_weights_make_way_for_every_experts_optimizer(go, monkeypatch):
    """A GPU that is half full with the first expert's frozen weights alone, and must hold both roles' state."""
    models, crowded_roles, load, init = [], [], offload.BlockOffloader.load, Role.__init__

    def frozen(model):
        return [p for p in model.parameters() if not p.requires_grad and not p.is_meta]

    def present():
        return sum(p.nbytes for model in models for p in frozen(model) if p.untyped_storage().nbytes())

    def crowded(device, coming):
        return present() + coming > sum(p.nbytes for p in frozen(models[0]))

    def watched(role, *args):
        init(role, *args)
        crowded_roles.append(crowded(None, 3 * 4 * sum(map(math.prod, role.plan.shapes.values()))))

    flags = "--switch-every 1 --steps 4 --sample-every 0"
    plain = go(wan22_moe_low_high_noise, "plain", flags)
    monkeypatch.setattr(
        offload.BlockOffloader, "load", lambda s, model, **k: (models.append(model), load(s, model, **k))
    )
    monkeypatch.setattr(devices, "crowded", crowded)
    monkeypatch.setattr(Role, "__init__", watched)
    compare.assert_same_training(go(wan22_moe_low_high_noise, "crowded", flags), plain)
    assert crowded_roles == [False, False]
    assert present() == sum(p.nbytes for model in models for p in frozen(model))  # the plan found room for both
