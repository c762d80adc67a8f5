"""A run, its settings and its base model are known by content, wherever they lie."""

import shutil
from dataclasses import replace

import pytest
from safetensors.torch import load_file

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import cli
from reeltune.common.run.finished import read_run
from tests.models.test_hub import WEIGHTS, edit_json, edit_weights, publish  # noqa: F401 (a fixture)
from tests.released import stored
from tests.run.test_run import files_of, names


def test_a_copied_config_never_trains_the_original(train, wan_lora, tmp_path):
    def again(path, *more):
        wan_lora["main"](cli.parse(wan_lora["Config"], ["--config", str(path), "--steps", "3", *more]))

    run, copy, alone = train("--keep-checkpoints 1"), tmp_path / "copy", tmp_path / "mine.yaml"
    before = files_of(run)
    shutil.copytree(run, copy)
    again(copy / "config.yaml")
    assert names(copy / "checkpoints") == ["step-000003"]

    shutil.copyfile(run / "config.yaml", alone)
    with pytest.raises(UserError, match=r"would train that run. Pass --output"):
        again(alone)
    alone.write_text(alone.read_text().replace(f"output: {run}", f"output: {tmp_path}/new"))
    assert cli.parse(wan_lora["Config"], ["--config", str(alone)]).output == tmp_path / "new"
    assert files_of(run) == before


def test_a_released_run_that_moved_with_its_model_and_data_finds_them(wan_lora, tmp_path):
    root = stored.unpack(tmp_path / "here", "a2df84b").rename(tmp_path / "there")
    cfg = cli.parse(wan_lora["Config"], ["--config", str(root / "runs/lora/config.yaml")])
    assert (cfg.output, cfg.model, cfg.data) == (root / "runs/lora", str(root / "wan"), (str(root / "clips"),))
    run = read_run(root / "runs/lora")
    run.check_model(wan.read_spec(run.settings["model"], None))
    assert read_run(root / "runs/hunyuan").family == "hunyuan"


def test_another_base_model_is_noticed_and_a_rotated_step_lists_the_rest(train, tiny_wan, capsys):
    folder = train("--steps 3 --save-every 1 --keep-checkpoints 1 --export-every 2")
    run, spec = read_run(folder), wan.read_spec(str(tiny_wan), None)
    run.check_model(spec)
    assert run.family == "wan" and "not the model" not in capsys.readouterr().err
    with pytest.raises(UserError, match=r"is not the model that .* trained on"):
        run.check_model(replace(spec, identity="other"))
    run.check_model(replace(spec, identity="other"), chosen=True)
    assert "is not the model" in capsys.readouterr().err
    with pytest.raises(UserError, match="have weights: exports/step-000002, exports/step-000003"):
        read_run(folder / "checkpoints/step-000001")


def test_a_hub_model_is_known_by_its_weights_and_not_by_its_commit(train, tiny_wan, publish, tmp_path):  # noqa: F811
    publish(model := shutil.copytree(tiny_wan, tmp_path / "model"), "t2v")
    run = read_run(train("--model someone/t2v --steps 1"))
    edit_json(model / "transformer/config.json", _diffusers_version="1.0")
    publish(model, "t2v", "b" * 40)
    run.check_model(wan.read_spec("someone/t2v"))
    edit_weights(model / WEIGHTS, extra={"proj_out.bias": load_file(model / WEIGHTS)["proj_out.bias"] + 1})
    publish(model, "t2v", "c" * 40)
    with pytest.raises(UserError, match=f"changed on the Hub .* --model someone/t2v@{'a' * 40}"):
        run.check_model(wan.read_spec("someone/t2v"))
