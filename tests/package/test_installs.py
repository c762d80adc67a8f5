"""The library as users install it, with copied recipes that run outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import av
import pytest

from tests import tiny
from tests.docs.launcher import ROOT

SOURCES = ("common", "kernels", "src", "recipes", "pyproject.toml", "requirements.txt", "README.md", ".gitignore")
# With the build tools of requirements-dev.txt at hand, pip needs no network.
BUILD = ["--no-deps", "--quiet", "--disable-pip-version-check", "--no-cache-dir"]
BUILD += ["--no-build-isolation"] if find_spec("hatch_requirements_txt") else []

QUICK = "--steps 2 --batch-size 1 --eval-every 0 --sample-every 0"
COMMANDS = {
    "wan_lora.py": f"{QUICK} --output wan",
    "wan22_moe_low_high_noise.py": f"{QUICK} --switch-every 1 --output experts",
    "hunyuan_lora.py": f"{QUICK} --output hunyuan",
    "dmd_distill.py": f"{QUICK} --generator-every 2 --output dmd",
    "causal_forcing.py": f"{QUICK} --output causal",
    "generate.py": "--run wan --prompt ring --steps 2 --output out.mp4",
    "convert_lora.py": "--lora wan --to comfyui --output converted.safetensors",
    "ltx2_lora.py": f"{QUICK} --output ltx2",
    "prepare_clips.py": "--input out.mp4 --output clips --captioner none",
}
# One process runs them all, since the imports take longer than the work. It ends by saying what it imported.
RUN_ALL = """
import json, runpy, sys
for recipe, flags in json.loads(sys.argv[1]):
    sys.argv = [recipe, *flags.split()]
    runpy.run_path(recipe, run_name="__main__")
own = [module for name, module in sys.modules.items() if name.partition(".")[0] == "reeltune"]
print(json.dumps([getattr(module, "__file__", None) or list(module.__path__)[0] for module in own]))
"""


def run(*words, cwd, library=None):
    env = dict(os.environ, CUDA_VISIBLE_DEVICES="")
    env |= {"PYTHONPATH": str(library), "HF_HOME": str(cwd / "no-settings")} if library else {}
    done = subprocess.run([*map(str, words)], cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{words}\n{done.stdout}\n{done.stderr}"
    return done.stdout


def run_from(library, commands, cwd):
    """Run scripts with their flags, and check that they imported the installed library and no other."""
    said = run(sys.executable, "-c", RUN_ALL, json.dumps(commands), cwd=cwd, library=library)
    imported = json.loads(said.splitlines()[-1])
    assert len(imported) > 50 and all(Path(path).is_relative_to(library) for path in imported)


def pip(command, *arguments, cwd):
    run(sys.executable, "-m", "pip", command, *BUILD, *arguments, cwd=cwd)


def copy_sources(folder):
    """The working tree, so that what is not yet committed counts."""
    built = shutil.ignore_patterns("__pycache__")
    for name in SOURCES:
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=built, dirs_exist_ok=True)
        else:
            shutil.copy(ROOT / name, folder)
    return folder


def files(folder, prefix=""):
    found = (path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)
    return {prefix + path.relative_to(folder).as_posix() for path in found}


@pytest.fixture(scope="module", params=["wheel", pytest.param("git", marks=pytest.mark.exhaustive)])
def library(request, tmp_path_factory):
    checkout, folder = copy_sources(tmp_path_factory.mktemp("checkout")), tmp_path_factory.mktemp("library")
    if request.param == "wheel":
        pip("wheel", "--wheel-dir", "dist", ".", cwd=checkout)
        (wanted,) = checkout.glob("dist/*.whl")
    else:
        settings = ("-c", "user.name=test", "-c", "user.email=test@localhost", "-c", "commit.gpgsign=false")
        for command in (["init"], ["add", "--all"], ["commit", "--no-verify", "--message", "All"]):
            run("git", *settings, *command, cwd=checkout)
        wanted = f"git+{checkout.as_uri()}"
    pip("install", "--target", folder, wanted, cwd=folder)
    shutil.rmtree(checkout)
    return folder


def test_an_install_holds_the_library_and_the_toys_under_one_name(library):
    (about,) = library.glob("reeltune-*.dist-info")
    assert {path.name for path in library.iterdir()} == {"reeltune", about.name}
    wanted = {"__init__.py", "py.typed"} | files(ROOT / "src/reeltune/assets", "assets/")
    wanted |= files(ROOT / "common", "common/") | files(ROOT / "kernels", "kernels/")
    wanted |= files(ROOT / "src/reeltune/tools", "tools/")
    assert files(library / "reeltune") == wanted
    assert "Requires-Dist: diffusers" in (about / "METADATA").read_text()


@pytest.mark.exhaustive
def test_every_recipe_runs_from_an_install_on_its_default_model(library, tmp_path):
    assert COMMANDS.keys() == {path.name for path in (ROOT / "recipes").glob("*.py")}
    for recipe in COMMANDS:
        shutil.copy(ROOT / "recipes" / recipe, tmp_path)
    run_from(library, list(COMMANDS.items()), tmp_path)

    for name in ("wan", "experts", "hunyuan", "dmd", "causal", "ltx2"):
        assert [loss > 0 for loss in losses(tmp_path / name)] == [True, True]
        assert any((tmp_path / name / "lora").rglob("pytorch_lora_weights.safetensors"))
    with av.open(tmp_path / "out.mp4") as video:
        assert len(list(video.decode(video=0))) == 33
    assert (tmp_path / "converted.safetensors").is_file() and any(tmp_path.glob("clips/*.mp4"))


def test_the_examples_train_and_sample_from_an_install(library, tmp_path):
    tiny.action_clips(tmp_path / "actions")
    tiny.clip_folder(tmp_path / "clips", fps=25)
    tiny.ltx_folder(tmp_path / "ltx")
    small = f"{QUICK} --height 32 --width 32 --frames 9"
    examples = {
        "feature_head": (f"{small} --data clips", ""),
        "action_conditioning": (f"{small} --data actions", "--extra action=[1,0]"),
        "ltx_video": (f"{small} --data clips --model ltx", ""),
    }
    assert examples.keys() == {path.stem for path in (ROOT / "recipes" / "examples").glob("*.py")}
    shutil.copy(ROOT / "recipes" / "generate.py", tmp_path)
    training, sampling = [], []
    for name, (flags, extra) in examples.items():
        shutil.copy(ROOT / "recipes" / "examples" / f"{name}.py", tmp_path)
        training.append((f"{name}.py", f"{flags} --output {name}"))
        sampling.append(("generate.py", f"--run {name} --prompt red --steps 2 --output {name}.mp4 {extra}"))
    run_from(library, training + sampling, tmp_path)

    for name in examples:
        assert [loss > 0 for loss in losses(tmp_path / name)] == [True, True]
        with av.open(tmp_path / f"{name}.mp4") as video:
            assert len(list(video.decode(video=0))) == 9


def test_the_kernels_folder_cannot_hide_the_package_of_that_name():
    assert not (ROOT / "kernels" / "__init__.py").exists()


def losses(folder):
    return [json.loads(line)["loss"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
