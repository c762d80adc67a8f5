"""The aliases in `reeltune.common.compat` work when they are used, and only users' programs use them."""

import ast
import importlib
import inspect
import pickle
from pathlib import Path

import pytest
import torch

from recipes import generate, wan_lora
from reeltune.common import compat
from reeltune.common.run import cli
from tests.released.surface import resolve

ROOT = Path(__file__).parents[2]


def test_an_old_path_is_todays_module():
    for old, new in compat.MODULES.items():
        assert importlib.import_module(compat.PACKAGE + old) is importlib.import_module(compat.PACKAGE + new)


def test_every_old_name_resolves_and_an_unknown_one_does_not():
    for module, names in compat.NAMES.items():
        for name in names:
            assert resolve(f"{compat.PACKAGE}{module}:{name}") is not None
        with pytest.raises(AttributeError, match="no_such_name"):
            resolve(f"{compat.PACKAGE}{module}:no_such_name")


def test_an_old_member_follows_a_subclass():
    from reeltune.common.parallel import World

    class Counting(World):
        def heartbeat(self, phase):
            return f"in {phase}"

    assert Counting(torch.device("cpu")).alive("sampling") == "in sampling"


def test_every_old_keyword_names_a_parameter_of_today():
    for path, keywords in compat.KEYWORDS.items():
        function = resolve(compat.PACKAGE + path)
        assert set(keywords) <= set(inspect.signature(function).parameters), path
        assert set(keywords.values()) <= set(inspect.signature(inspect.unwrap(function)).parameters), path


def test_a_pickle_that_names_an_old_path_loads():
    from reeltune.common.distributed.sequence import SequenceGroup

    assert pickle.loads(b"creeltune.common.sequence\nSequenceGroup\n.") is SequenceGroup


def test_the_project_imports_no_old_name():
    old = {*compat.MODULES, *(f"{module}.{name}" for module, names in compat.NAMES.items() for name in names)}
    found = []
    for folder in ("common", "recipes", "benchmarks", "toy"):
        for path in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(path.read_text())):
                if isinstance(node, ast.ImportFrom):
                    names = {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
                    found += [(path.name, name) for name in names if name.removeprefix(compat.PACKAGE) in old]
    assert found == []


def test_a_script_calls_the_steps_of_generate_py_with_the_released_parameters(tiny_wan, clips, tmp_path):
    run = tmp_path / "run"
    flags = f"--model {tiny_wan} --data {clips} --output {run} --frames 5 --height 32 --width 32 --steps 1"
    wan_lora.main(cli.parse(wan_lora.Config, f"{flags} --sample-every 0 --eval-every 0".split()))

    cfg = generate.with_run(cfg=generate.Config("", run=run), folder=run, trained=True)
    spec = generate.read_spec(cfg=cfg, experts=False)
    dit, _ = generate.build(cfg=cfg, spec=spec, component="transformer")
    assert (cfg.frames, cfg.lora, spec.folder) == (5, (run / "lora",), tiny_wan)
    assert any("lora0" in name for name, _ in dit.named_modules())
    assert not generate.is_causal(cfg=cfg)
    assert cfg.any_run == run

    experts = generate.Config("", model=str(tiny_wan), high_noise_lora=cfg.lora)
    assert [generate.for_expert(cfg=experts, which=which).lora for which in ("high", "low")] == [cfg.lora, ()]
