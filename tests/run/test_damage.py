"""A stored file that is damaged gives the clean result, or a message that names it."""

import contextlib
import io
import json
import math
import runpy
import shutil
from functools import partial

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.run import Role, cli
from reeltune.common.run.finished import read_run
from tests.launch import compare
from tests.run.conftest import ROOT
from tests.run.test_run import flip_a_bit, names

DAMAGES = {
    "bit": lambda data, at: data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :],
    "cut": lambda data, at: data[:at],
    "zeros": lambda data, at: data[:at] + bytes(len(data) - at),
    "gone": lambda data, at: None,
}


@pytest.fixture(scope="module")
def generate():
    recipe = runpy.run_path(str(ROOT / "recipes" / "generate.py"))

    def sample(run):
        output = run.parent / "out.mp4"
        recipe["main"](cli.parse(recipe["Config"], f"--run {run} --prompt red --steps 1 --output {output}".split()))
        return output.read_bytes()

    return sample


def clean_or_named(path, work, check):
    """`work` gives what `check` accepts. If not, or if it refuses, it has named `path` or the step that holds it."""
    said = io.StringIO()
    try:
        with contextlib.redirect_stderr(said), contextlib.redirect_stdout(io.StringIO()):
            clean = check(work())
    except UserError as error:
        clean = False
        said.write(str(error))
    named = path.parent.name if path.name == "checkpoint.json" else path.name
    assert clean or named in said.getvalue(), (path, said.getvalue())


@pytest.mark.parametrize("examples", [4, pytest.param(120, marks=pytest.mark.exhaustive)])
def test_any_one_stored_file_may_be_damaged(train, generate, tmp_path, examples):
    live, stored, whole = tmp_path / "live", tmp_path / "stored", tmp_path / "whole"
    flags = f"--output {live}/run --cache {live}/cache --save-every 1 --keep-checkpoints 2 --ema-decay 0.5"
    video = generate(train(flags))
    shutil.copytree(live, stored)
    shutil.copytree(train(f"{flags} --steps 3"), whole)
    paths = [path.relative_to(stored) for path in sorted(stored.glob("*/**/*")) if path.is_file()]

    def same_weights(run, path):
        rounding = 1e-5 if live / "cache" in path.parents else 0  # a caption is encoded again in another batch
        ours, theirs = compare.exported(run), compare.exported(whole)
        return ours.keys() == theirs.keys() and all((ours[key] - theirs[key]).abs().max() <= rounding for key in ours)

    def same_run(run, path):
        return same_weights(run, path) and (
            live / "cache" in path.parents or compare.metrics(run) == compare.metrics(whole)
        )

    @settings(max_examples=examples, phases=[Phase.generate], suppress_health_check=list(HealthCheck))
    @given(st.randoms(use_true_random=True))
    def check(random):
        shutil.rmtree(live)
        shutil.copytree(stored, live)
        path = live / random.choice([path for path in paths if (stored / path).stat().st_size])
        data = path.read_bytes()
        damaged = DAMAGES[random.choice(list(DAMAGES))](data, random.randrange(len(data)))
        path.unlink() if damaged is None else path.write_bytes(damaged)
        clean_or_named(path, lambda: generate(live / "run"), video.__eq__)
        clean_or_named(path, lambda: train(f"{flags} --steps 3"), partial(same_run, path=path))
        if (live / "run/checkpoints/step-000003").exists():  # a warning excuses a lost log line, never other weights
            assert same_weights(live / "run", path), path

    check()


def test_a_damaged_export_is_never_published_or_sampled(train, capsys):
    run = train("--trigger zork")
    good, name = compare.exported(run), "lora/pytorch_lora_weights.safetensors"
    flip_a_bit(run / "checkpoints/step-000002" / name)
    with pytest.raises(UserError, match=f"step-000002/{name} is damaged"):
        _ = read_run(run / "checkpoints/step-000002").weights
    train("--trigger zork")
    assert f"{name} is damaged; exporting step 2 again" in capsys.readouterr().err
    for folder in (run, run / "checkpoints/step-000002"):
        torch.testing.assert_close(compare.exported(folder), good, rtol=0, atol=0)
    (run / "lora/comfyui.safetensors").unlink()  # moved into ComfyUI's folder
    assert read_run(run).weights == run / "lora" and not any(run.glob(".draft*"))


@pytest.mark.exhaustive
def test_a_changed_number_in_a_manifest_is_noticed(train, capsys):
    path = train("--save-every 1") / "checkpoints/step-000002/checkpoint.json"
    path.write_text(path.read_text().replace('"step": 2,', '"step": 3,', 1))
    train("--save-every 1")
    assert "checkpoint.json is missing or damaged" in capsys.readouterr().err


def test_a_bad_line_costs_only_itself(train, capsys):
    path = train("--steps 3") / "metrics.jsonl"
    first, _, third = path.read_bytes().splitlines(keepends=True)
    path.write_bytes(first + b'{"step": 2, "lo\xff\n' + third)
    assert [line["step"] for line in compare.metrics(train("--steps 4"))] == [1, 3, 4]
    assert "metrics.jsonl is damaged in line 2 (1 in all)" in capsys.readouterr().err
    train("--steps 4")
    assert "metrics.jsonl" not in capsys.readouterr().err
    path.write_bytes(first)
    train("--steps 4")
    assert "metrics.jsonl has lost or changed lines" in capsys.readouterr().err


def test_skipped_steps_rotate_out_no_checkpoint_and_replace_no_export(train, tmp_path, monkeypatch):
    update = Role.update

    def diverging(role, step, losses, **options):
        return update(role, step, (x._replace(value=x.value * math.nan) if step > 2 else x for x in losses), **options)

    monkeypatch.setattr(Role, "update", diverging)
    with pytest.raises(UserError, match="in a row were not finite"):
        train("--steps 9 --save-every 1 --keep-checkpoints 2")
    run = tmp_path / "run"
    assert names(run / "checkpoints")[:2] == ["step-000001", "step-000002"]
    assert json.loads((run / "lora/.checksums.json").read_text()) == json.loads(
        (run / "checkpoints/step-000002/lora/.checksums.json").read_text()
    )


def test_a_sample_that_is_not_finite_is_never_written(train, generate, monkeypatch, capsys):
    monkeypatch.setattr(wan.Sampler, "denoise", lambda self, noise, *rest: noise * math.nan)
    run = train("--steps 1 --sample-every 1")
    assert "a sample of step 1 is not finite" in capsys.readouterr().err
    with pytest.raises(UserError, match=r"not finite.*earlier step"):
        generate(run)
    assert not any(run.parent.rglob("*.mp4"))
