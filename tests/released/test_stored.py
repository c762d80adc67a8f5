"""What each release wrote still opens, under today's recipes and under a user's copies of the released ones."""

import json
from pathlib import Path

import av
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file

from tests.released import stored

TODAY = Path(__file__).parents[2] / "recipes"


@pytest.fixture(params=stored.RELEASES)
def release(request):
    if request.node.callspec.params.get("name") in stored.NOT_RECORDED.get(request.param, ()):
        pytest.skip("this run was not recorded from this release")
    return request.param


@pytest.fixture
def root(tmp_path, release):
    return stored.unpack(tmp_path, release)


@pytest.fixture(params=["today", "copied"])
def recipes(request, root):
    return TODAY if request.param == "today" else root / "recipes"


def written(root):
    paths = (*root.glob("cache/**/*.safetensors"), *root.glob("runs/*/trajectories/*/*"))
    return {path: path.stat().st_mtime_ns for path in paths}


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_resumes_as_the_release_resumed_it_and_encodes_nothing(root, recipes, name, capsys):
    before = written(root)
    run = stored.train(root, recipes, name, stored.CONTINUED)
    said = capsys.readouterr().out
    assert "Resuming from" in said and "Changed since then" not in said
    assert before and written(root) == before
    expected, found = json.loads((root / "expected.json").read_text())[name], stored.outcome(run)
    assert {key: found.get(key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-7)


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_stored_config_yaml_feeds_config(root, name):
    run = root / "runs" / name
    before = yaml.safe_load((run / "config.yaml").read_text())
    stored.call(TODAY / stored.RUNS[name][0], f"--config {run / 'config.yaml'} --steps 3")
    assert (before | {"steps": 3}).items() <= yaml.safe_load((run / "config.yaml").read_text()).items()
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == ["step-000002", "step-000003"]


@pytest.mark.parametrize("name", stored.RUNS)
def test_generate_samples_a_stored_run(root, recipes, name):
    steps = "" if name in ("dmd", "ode", "consistency", "forcing") else "--steps 2"
    output = root / "out.mp4"
    stored.call(recipes / "generate.py", f"--run {root}/runs/{name} --prompt red --frames 13 {steps} --output {output}")
    with av.open(output) as file:
        assert [(frame.height, frame.width) for frame in file.decode(video=0)] == [(32, 32)] * 13


@pytest.mark.parametrize("file", ["pytorch_lora_weights.safetensors", "comfyui.safetensors"])
def test_a_stored_adapter_merges_whole(root, recipes, file):
    folder, weights = root / "runs/lora/lora", "transformer/diffusion_pytorch_model.safetensors"
    flags = f"--model {root}/wan --lora {folder / file} --to merged --output {root}/merged"
    stored.call(recipes / "convert_lora.py", flags)
    adapter = load_file(folder / "pytorch_lora_weights.safetensors")
    base, merged = load_file(root / "wan" / weights), load_file(root / "merged" / weights)
    for layer in ("blocks.0.attn1.to_q", "blocks.0.attn2.to_v"):
        change = adapter[f"transformer.{layer}.lora_B.weight"] @ adapter[f"transformer.{layer}.lora_A.weight"]
        assert change.abs().max() > 1e-3
        torch.testing.assert_close(merged[f"{layer}.weight"] - base[f"{layer}.weight"], change)


def test_config_files_keep_their_names(root):
    released = {path.name for path in (root / "recipes" / "configs").iterdir()}
    assert released and released <= {path.name for path in (TODAY / "configs").iterdir()}


def test_masks_that_a_release_ignored_do_not_change_its_run(tmp_path, capsys):
    root = stored.unpack(tmp_path, "a2df84b")
    for path in list((root / "clips").glob("*.txt")):
        Image.linear_gradient("L").resize((32, 32)).save(path.with_name(f"{path.stem}-masklabel.png"))
    stored.train(root, TODAY, "lora", stored.STOPPED + 1)
    found = stored.outcome(stored.train(root, TODAY, "lora", stored.CONTINUED))
    expected = json.loads((root / "expected.json").read_text())["lora"]
    assert {key: found.get(key) for key in expected} == pytest.approx(expected, rel=1e-3, abs=1e-7)
    assert capsys.readouterr().out.count("has masks, which this run does not use") == 2
