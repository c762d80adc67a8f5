"""The examples that bring model code of their own, as whole runs: training, resuming, and generate.py."""

import json
import runpy
import shutil
import sys
from dataclasses import replace
from functools import partial
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import LTXPipeline
from safetensors.torch import load_file

from recipes import convert_lora, generate
from reeltune.common.errors import UserError
from reeltune.common.models import user_code, wan
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.run import cli
from reeltune.tools import run_code
from tests import tiny
from tests.examples import scratch_family
from tests.launch import compare
from tests.launch.matrix import LAYOUTS, Bench, Recipe

EXAMPLES = Path(__file__).parents[2] / "recipes" / "examples"
SMALL = "--height 32 --width 32 --frames 9 --rank 4 --batch-size 2"


def train(script, flags):
    """Run a recipe as `python script flags` does, so that its classes belong to `__main__`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", [str(script), *f"{SMALL} {flags}".split()])
        patch.setattr(torch.cuda, "is_available", lambda: False)  # runs are exact on a CPU
        runpy.run_path(str(script), run_name="__main__")


def frames_of(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(float)


@pytest.fixture
def sample(tmp_path):
    def sample(flags):
        words = ["--prompt", "a square", *f"--steps 4 --output {tmp_path}/out.mp4 {flags}".split()]
        generate.main(cli.parse(generate.Config, words))
        return frames_of(tmp_path / "out.mp4")

    return sample


def assert_resumes_exactly(script, flags, tmp_path):
    """With samples on, which a resume's memory probe makes too."""
    (prompts := tmp_path / "prompts.csv").write_text("caption,steps\na square,2\n")
    flags += f" --prompts {prompts} --sample-every 3 --eval-every 0 --ema-decay 0.5"
    for name, stops in (("straight", [3]), ("resumed", [1, 3])):
        for steps in stops:
            train(script, f"{flags} --output {tmp_path / name} --steps {steps}")
    compare.assert_identical(tmp_path / "resumed", tmp_path / "straight")
    resumed, straight = (frames_of(tmp_path / name / "samples/step-000003/00.mp4") for name in ("resumed", "straight"))
    assert np.array_equal(resumed, straight)


def redness(frames):
    return float((frames[..., 0] - frames[..., 2]).mean())


@pytest.fixture(scope="module")
def action_data(tmp_path_factory):
    return tiny.action_clips(tmp_path_factory.mktemp("actions"))


@pytest.fixture(scope="module")
def action_run(tmp_path_factory, action_data):
    """The toy, trained on a red and a blue clip that differ only in their action."""
    root = tmp_path_factory.mktemp("action")
    prompts = [{"caption": "a square", "action": action, "num_inference_steps": 4} for action in ([0, 1], [1, 0])]
    (root / "prompts.json").write_text(json.dumps({"data": prompts}))
    flags = "--steps 40 --lr 1e-2 --lr-schedule constant --action-lr 1e-2 --sample-every 40 --eval-every 40"
    train(
        EXAMPLES / "action_conditioning.py",
        f"{flags} --data {action_data} --prompts {root}/prompts.json --output {root}/run",
    )
    return root / "run"


def test_the_action_steers_samples_in_training_and_in_generate(action_data, action_run, sample):
    vae = Vae(wan.read_spec(None), torch.device("cpu"))  # the toy's VAE dulls plain colours, so it sets the target
    clips = (torch.from_numpy(frames_of(action_data / f"{name}.mp4")).byte() for name in ("blue", "red"))
    blue, red = (redness(vae.decode(vae.encode(clip)).float().numpy()) for clip in clips)
    assert blue < -20 and red > 20
    expected = pytest.approx([blue, red], abs=(red - blue) / 5)
    assert [redness(frames_of(action_run / f"samples/step-000040/0{index}.mp4")) for index in (0, 1)] == expected
    flags = (
        f"--run {action_run} --extra action=[0,1]",
        f"--run {action_run}/checkpoints/step-000040 --extra action=[1.0,0]",
    )
    assert [redness(sample(words)) for words in flags] == expected


def test_the_action_run_resumes_exactly(action_data, tiny_wan, tmp_path):
    assert_resumes_exactly(EXAMPLES / "action_conditioning.py", f"--model {tiny_wan} --data {action_data}", tmp_path)
    ours, theirs = (load_file(tmp_path / name / "extras/action.safetensors") for name in ("resumed", "straight"))
    assert theirs["output.weight"].any() and all(torch.equal(ours[name], theirs[name]) for name in theirs)


@pytest.mark.parametrize(
    "flags, message",
    [
        ("", r'trained with the input `action`. Pass it as --extra "action=\[0, 0\]"'),
        ("--extra action", "is not NAME=VALUE"),
        ("--extra action=[1,0] speed=2", "--extra speed: .* It takes: action"),
        ("--extra action=[1,0] action=[0,1]", "twice"),
        ("--extra action=[1,0,0]", r"shape \[3\], and the run was trained with \[2\]"),
        ("--extra action=1", r"shape \[\]"),
        ("--extra action=left", "not a number or a list of numbers"),
        ("--extra action=[1,[0]]", "not a number or a list of numbers"),
        ('--extra action=["a","b"]', "not a number or a list of numbers"),
        ("--extra action=[1,NaN]", "NaN or infinity"),
    ],
)
def test_a_bad_extra_is_named(action_run, sample, flags, message):
    with pytest.raises(UserError, match=message):
        sample(f"--run {action_run} {flags}")


def test_a_model_without_a_conditioner_refuses_an_extra(sample):
    with pytest.raises(UserError, match="needs a --run that trained a Conditioner"):
        sample("--extra action=[1,0]")


def test_a_text_column_stays_text():
    assert run_code.parse_extra(["label=001=a"], {"label": None}) == {"label": ["001=a"]}


def test_whole_numbers_have_the_dtype_that_they_had_in_training():
    extra = run_code.parse_extra(["action=[1, 0]", "on=true"], {"action": (2,), "on": ()})
    torch.testing.assert_close(extra, {"action": torch.tensor([[1.0, 0.0]]), "on": torch.tensor([1.0])})


def test_a_conditioner_refuses_arguments_that_cannot_be_recorded():
    class Scale(user_code.Conditioner):
        def __init__(self, start):
            super().__init__(columns={"speed": ()})

    with pytest.raises(UserError, match="arguments of Scale"):
        Scale(torch.ones(1))


@pytest.fixture(scope="module")
def ltx(tmp_path_factory):
    root = tmp_path_factory.mktemp("ltx")
    return tiny.ltx_folder(root / "model"), tiny.clip_folder(root / "clips", fps=25)


@pytest.fixture(scope="module")
def ltx_run(tmp_path_factory, ltx):
    """A run of a user's copy of the recipe, started with relative paths."""
    root = tmp_path_factory.mktemp("project")
    shutil.copyfile(EXAMPLES / "ltx_video.py", root / "mine.py")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(root)
        flags = "--steps 20 --lr 2e-2 --eval-every 20 --sample-every 0 --output run"
        train("mine.py", f"--model {ltx[0]} --data {ltx[1]} {flags}")
    return root / "run"


def test_ltx_learns(ltx, ltx_run, tmp_path):
    flags = f"--model {ltx[0]} --data {ltx[1]} --steps 1 --lr 1e-9 --sample-every 0 --output {tmp_path}"
    train(EXAMPLES / "ltx_video.py", flags)
    before, after = (compare.metrics(run)[-1]["train_clips_loss"] for run in (tmp_path, ltx_run))
    assert after < 0.7 * before


def test_ltx_resumes_exactly(ltx, tmp_path):
    assert_resumes_exactly(EXAMPLES / "ltx_video.py", f"--model {ltx[0]} --data {ltx[1]}", tmp_path)


def test_a_step_count_that_the_scheduler_cannot_take_is_named(ltx_run, sample):
    with pytest.raises(UserError, match="NaN timesteps with steps=1"):
        sample(f"--run {ltx_run} --steps 1")


def test_generate_samples_a_moved_run_as_stock_diffusers_does(ltx, ltx_run, sample, tmp_path, monkeypatch, capsys):
    moved, written = shutil.copytree(ltx_run, tmp_path / "elsewhere"), []
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    user_code._import.cache_clear()
    write_video = generate.data.write_video
    monkeypatch.setattr(generate.data, "write_video", lambda *args: (written.append(args[1]), write_video(*args)))
    sample("--run elsewhere")
    assert f"Loading code from {ltx_run.parent / 'mine.py'}" in capsys.readouterr().out

    pipeline = LTXPipeline.from_pretrained(ltx[0])
    pipeline.load_lora_weights(moved / "lora", weight_name="pytorch_lora_weights.safetensors")
    options = {"height": 32, "width": 32, "num_frames": 9, "num_inference_steps": 4, "output_type": "pt"}
    expected = pipeline("a square", generator=generate.rng.generator(0, "sample", 0), **options).frames[0]
    assert (written[0] - 255 * expected.permute(0, 2, 3, 1)).abs().max() < 0.51

    code = f"--code {EXAMPLES / 'ltx_video.py'}"
    flags = f"--model {ltx[0]} --lora {moved} --to merged --output merged {code}"
    convert_lora.main(cli.parse(convert_lora.Config, flags.split()))
    sample(f"--model merged {code} --height 32 --width 32 --frames 9")
    assert (written[1].float() - written[0]).abs().max() <= 1


def test_a_changed_or_missing_file_names_the_way_out(ltx_run, sample, tmp_path):
    run, script = shutil.copytree(ltx_run, tmp_path / "run"), tmp_path / "mine.py"
    about = json.loads((run / "run.json").read_text())
    about["code"]["family"]["file"] = str(script)
    (run / "run.json").write_text(json.dumps(about))
    with pytest.raises(UserError, match=f"LTXVideo was defined in {script}, which is missing.* --code FILE"):
        sample(f"--run {run}")

    script.write_text("raise AssertionError('a changed file must not run')\n")
    with pytest.raises(UserError, match=f"has changed since.* --code {script}"):
        sample(f"--run {run}")
    with pytest.raises(UserError, match="does not define the run's LTXVideo"):
        sample(f"--run {run} --code {EXAMPLES / 'action_conditioning.py'}")
    with pytest.raises(UserError, match="no such Python file"):
        sample(f"--run {run} --code {tmp_path}/absent.py")
    with pytest.raises(UserError, match="must define one model family, and it defines none"):
        sample(f"--code {EXAMPLES / 'action_conditioning.py'}")

    script.write_text((EXAMPLES / "ltx_video.py").read_text() + "# edited\n")
    assert np.array_equal(sample(f"--run {run} --code {script}"), sample(f"--run {ltx_run}"))


@pytest.mark.parametrize("inside", [True, False], ids=["inside the run", "relative"])
def test_code_that_came_with_a_run_needs_the_flag(ltx_run, sample, tmp_path, monkeypatch, inside):
    run = shutil.copytree(ltx_run, tmp_path / "run")
    script = shutil.copyfile(EXAMPLES / "ltx_video.py", (run if inside else tmp_path) / "mine.py")
    monkeypatch.chdir(tmp_path)
    about = json.loads((run / "run.json").read_text())
    about["code"]["family"]["file"] = str(script) if inside else script.name
    (run / "run.json").write_text(json.dumps(about))
    with pytest.raises(UserError, match="may have come with the run"):
        sample(f"--run {run}/checkpoints/step-000020")


def test_a_file_of_functions_is_a_family_too(tiny_wan, sample, tmp_path):
    (tmp_path / "family.py").write_text("from reeltune.common.models.wan import Encoder, Sampler, build, read_spec\n")
    flags = f"--model {tiny_wan} --height 32 --width 32 --frames 5"
    assert np.array_equal(sample(f"{flags} --code {tmp_path}/family.py"), sample(flags))


@pytest.mark.parametrize("mode", ["", "--full"])
def test_a_family_from_scratch_trains_resumes_and_is_sampled(sample, tmp_path, mode):
    script, model = scratch_family.__file__, tmp_path / "model"
    scratch_family.save_model(model)
    clips = tiny.clip_folder(tmp_path / "clips")
    assert_resumes_exactly(script, f"--model {model} --data {clips} --lr 1e-2 {mode}", tmp_path)
    run = (tmp_path / "resumed").rename(tmp_path / "moved")
    trained = sample(f"--run {run} --steps 2")
    assert np.array_equal(trained, frames_of(run / "samples/step-000003/00.mp4"))
    assert not np.array_equal(trained, sample(f"--model {model} --code {script} --steps 2"))


def test_an_outside_family_must_say_where_it_is_defined(tmp_path):
    scratch_family.save_model(tmp_path)
    with pytest.raises(UserError, match="Spec of Pixels has no `source`"):
        replace(scratch_family.Pixels().read_spec(str(tmp_path)), source=None)


LTX_CLIPS = partial(tiny.clip_folder, count=3, size=48, fps=25)
RECIPES = {
    "lora": Recipe(EXAMPLES / "ltx_video.py", tiny.ltx_folder, "--sample-every 3", data=LTX_CLIPS),
    "full": Recipe(EXAMPLES / "ltx_video.py", tiny.ltx_folder, "--full", data=LTX_CLIPS),
    "action": Recipe(
        EXAMPLES / "action_conditioning.py", tiny.wan_folder, "--height 32 --width 32", data=tiny.action_clips
    ),
}
LAUNCHES = [
    pytest.param(name, layout, sp, marks=() if (name, layout) == ("lora", "fsdp2") else pytest.mark.exhaustive)
    for name, sp in (("lora", 1), ("full", 1), ("action", 2))
    for layout in ("ddp", "fsdp2", "fsdp1", "zero2", "zero3")
]


@pytest.fixture(scope="module")
def bench(tmp_path_factory):
    return Bench(tmp_path_factory.mktemp("bench"))


@pytest.mark.parametrize("name, layout, sp", LAUNCHES)
def test_two_ranks_train_the_same_model_as_one_process(bench, tmp_path, name, layout, sp):
    launch = bench.launch(RECIPES[name], tmp_path, LAYOUTS[layout], sp).succeed()
    if name != "action":  # its embedding is replicated
        compare.assert_layout(launch.held, LAYOUTS[layout], sp, full=name == "full")
    compare.assert_same_training(tmp_path, bench.reference(RECIPES[name]))


@pytest.mark.exhaustive
def test_a_launch_with_sequence_parallelism_is_refused(bench, tmp_path):
    launch = bench.launch(RECIPES["lora"], tmp_path, LAYOUTS["ddp"], sp=2)
    assert all(launch.wait()) and "does not support --sp-size 2" in launch.output and "Traceback" not in launch.output
