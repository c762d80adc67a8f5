"""The command at the top of each config, as a dry run on its full-size model: on the meta device, and offline."""

import re
import shlex
from pathlib import Path

import pytest
import yaml

from reeltune.common.memory import devices, planner
from tests import tiny, tiny_control
from tests.configs import architectures, hub
from tests.docs import launcher
from tests.docs.launcher import ROOT

CONFIGS = sorted((ROOT / "recipes" / "configs").iterdir())
GPU_GIB = 75  # what an 80 GB GPU leaves


def command(config):
    header = "\n".join(line[1:] for line in config.read_text().splitlines() if line.startswith("#"))
    found = re.search(r"accelerate launch .*", header.replace("\\\n", " "))
    assert found, f"{config.name} has no `accelerate launch` command in its comments"
    return shlex.split(found[0])


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    """The files that the commands name. The clips are long enough for every config."""
    folder = tmp_path_factory.mktemp("inputs")
    for name in hub.VARIANTS:
        architectures.write_pipeline(name, hub.snapshot(folder / "hub", name))
    for expert in ("high_noise_model", "low_noise_model"):
        architectures.write_weights(hub.FUN_CONTROL, folder / "fun-control" / expert)
    tiny_control.control_clips(folder, count=1, frames=100, size=32)
    tiny.clip_folder(folder / "clips", count=1, frames=1400)
    (folder / "scenes").symlink_to("clips")
    (folder / "prompts.txt").write_text("a red square\n")
    return folder


@pytest.fixture
def workplace(inputs, tmp_path, monkeypatch):
    for path in (*inputs.iterdir(), ROOT / "recipes", ROOT / "accelerate_configs"):
        (tmp_path / path.name).symlink_to(path)
    monkeypatch.chdir(tmp_path)
    hub.use(inputs / "hub", monkeypatch)
    monkeypatch.setattr(devices, "host_limit", lambda: 256 * devices.GIB)


def finish(run):
    """Leave in `run` what the config that writes there would, and return its settings."""
    (earlier,) = (words for words in map(command, CONFIGS) if f"--output {run} " in f"{' '.join(words)} ")
    cfg = launcher.read(earlier).config()
    own = cfg.settings()
    settings = finish(cfg.init) | {name: own[name] for name in cfg.given & own.keys()} if cfg.init else own
    assert settings["full"], "only a run of all weights can be made up here"
    pipeline = architectures.write_pipeline(settings["model"], run / "model")
    architectures.write_weights(settings["model"], pipeline / "transformer")
    (run / "config.yaml").write_text(yaml.safe_dump(settings))
    (run / "run.json").write_text('{"format": 1}')
    return settings


@pytest.mark.parametrize("config", CONFIGS, ids=lambda path: path.stem)
def test_a_config_fits_its_model_and_its_launch(config, workplace, monkeypatch, capsys):
    start = launcher.read(command(config))
    cfg = start.config()
    assert Path(cfg.config).resolve() == config.resolve()
    assert start.processes % cfg.sp_size == 0, "its command starts too few processes for its sp_size"
    name = finish(cfg.init)["model"] if getattr(cfg, "init", None) else cfg.model
    name = hub.FUN_CONTROL if name == "fun-control" else name

    plans, choose = [], planner.choose
    monkeypatch.setattr(planner, "choose", lambda *args, **more: plans.append(choose(*args, **more)) or plans[-1])
    start.run("--dry-run", "--sp-size", 1, "--precision", "bf16", "--memory-gb", GPU_GIB)
    said = capsys.readouterr()
    print(said.out, said.err)

    trained, total = (int(n.replace(",", "")) for n in re.search(r"([\d,]+) of ([\d,]+) parameters", said.out).groups())
    added = total - architectures.TRANSFORMERS[name][1]
    if getattr(cfg, "sparsity", None) is None:
        assert added in ((0,) if cfg.full else (trained, 2 * trained))  # a critic's adapter is the second
    else:
        assert 0 < added < total / 10  # the gates
    assert trained == total if cfg.full else 0 < trained < total / 20
    assert "Dry run" in said.out
    assert "Data: 48 kept" not in said.out, "its command names no --data, so it would train on the demo clips"
    if start.processes == 1:
        assert plans[0].device_bytes <= GPU_GIB * devices.GIB and "warning" not in said.err.lower()


@pytest.mark.parametrize("name", architectures.TRANSFORMERS)
def test_the_architectures_have_the_released_sizes(name):
    count = sum(parameter.numel() for parameter in architectures.transformer(name).parameters())
    assert count == architectures.TRANSFORMERS[name][1]


def test_every_released_model_and_task_has_a_config():
    configs = [yaml.safe_load(path.read_text()) for path in CONFIGS if not path.name.startswith(("dmd", "causal"))]
    covered = {(config.get("model"), config.get("start_image", False)) for config in configs}
    assert covered >= {(name, False) for name in hub.VARIANTS} | {(hub.TI2V_5B, True)}
