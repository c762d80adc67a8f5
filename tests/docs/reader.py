"""A reader who types a page's commands into a shell, top to bottom, in a fresh copy of the checkout.

bash and make are real. The programs that they start only write down their arguments, and `Reader.call` then does their
work in this process, which has the imports already.
"""

import argparse
import os
import re
import runpy
import shutil
import subprocess
import sys
import warnings
from contextlib import chdir, suppress
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import pytest
import tyro

from tests.configs import hub
from tests.docs import inputs, launcher
from tests.docs.launcher import ROOT

_NOTED = ("python", "accelerate", "pip", "pytest", "hf", "ruff", "mypy")
_NOTE = """#!/bin/sh
printf '%s\\0' "$PWD" "${0##*/}" "$@" >> "$CALLS"
printf '\\n\\0' >> "$CALLS"
"""
_SLURM = {"srun": '#!/bin/sh\nexec "$@"\n', "scontrol": "#!/bin/sh\necho 127.0.0.1\n"}
_SLURM_JOB = {"SLURM_NNODES": "8", "SLURM_NODEID": "0", "SLURM_JOB_NODELIST": "first"}
_REAL = ("bash", "make", "cat", "cp", "env", "head", "ls", "mkdir", "mv", "touch")

LIMITS = {"height": inputs.SIZE, "width": inputs.SIZE, "steps": 2, "batch_size": 2, "grad_accum": 2, "min_blocks": 1}
LIMITS |= {"solver_steps": 2, "ode_clips": 2, "generator_every": 2, "sp_size": 1, "error_entries": 2}
"""A flag that is above its limit, or left to a toy's suggestion, is cut down to it."""


class Reader:
    def __init__(self, folder, files=None):
        self.home, self.venv = folder, folder / "venv"
        self.place = folder / "reeltune"
        shutil.copytree(files, self.place) if files else self.place.mkdir()
        (self.place / "docs").mkdir()
        for name in ("recipes", "accelerate_configs"):
            shutil.copytree(ROOT / name, self.place / name)
        for name in ("Makefile", "pyproject.toml", *_requirements()):
            shutil.copy(ROOT / name, self.place)
        (self.venv / "bin").mkdir(parents=True)
        for name, text in (dict.fromkeys(_NOTED, _NOTE) | _SLURM).items():
            (self.venv / "bin" / name).write_text(text)
            (self.venv / "bin" / name).chmod(0o755)
        for name in _REAL:
            (self.venv / "bin" / name).symlink_to(shutil.which(name))
        for stamp in (".torch", ".requirements", ".requirements-dev"):
            (self.venv / stamp).touch()
        self.parses_only = False
        self.toy_samples = False

    def type(self, text):
        """A script as a whole, or else command by command."""
        for line in [text] if text.startswith("#!") else text.replace("\\\n", " ").splitlines():
            print("$", line)
            for place, *words in self._shell(line):
                with chdir(place):
                    self.call([inputs.PLACEHOLDERS.get(word, word.removeprefix("/shared/")) for word in words])

    def _shell(self, line):
        calls, end = self.home / "calls", self.home / "end"
        calls.write_text("")
        env = {"PATH": str(self.venv / "bin"), "VENV": str(self.venv), "CALLS": str(calls), **_SLURM_JOB}
        script = f"{line}\npwd > '{end}'"
        done = subprocess.run(["bash", "-euc", script], cwd=self.place, env=env, capture_output=True, text=True)
        assert done.returncode == 0, f"{line}\n{done.stderr}"
        self.place = Path(end.read_text().strip())
        return [call.split("\0")[:-1] for call in calls.read_text().split("\n\0")[:-1]]

    def call(self, words):
        match words:
            case ["python", "-m", "pytest" | "pip" as program, *rest]:
                self.call([program, *rest])
            case ["python", "-m", module, *flags]:
                self.module(module, flags)
            case ["python", *_] | ["accelerate", "launch", *_]:
                self.script(words)
            case ["pip", "install", *wanted]:
                self.install(wanted)
            case ["pytest", *arguments]:
                check_pytest(arguments)
            case ["hf", *arguments]:
                check_hf(arguments)
            case ["ruff" | "mypy", *_]:
                pass  # `make lint`, which CI runs
            case _:
                pytest.fail(f"No test knows how to run {words}.")

    def script(self, words):
        """On one process: tests/launch has the launches of several."""
        start = launcher.read(words)
        if Path(start.script).parts[0] in ("tests", "benchmarks"):
            return self.module(start.script.removesuffix(".py").replace("/", "."), start.flags)
        if "--help" in start.flags:
            with pytest.raises(SystemExit, match="0"):
                start.run()
            return
        cfg = start.config()
        assert start.processes % getattr(cfg, "sp_size", 1) == 0, "--sp-size does not divide the processes"
        if self.parses_only:
            return
        output = Path(cfg.output)
        for word in start.flags:
            if word.endswith(".safetensors") and not Path(word).exists() and Path(word) != output:
                inputs.write_lora(word)
        trained = hasattr(cfg, "lr") and not cfg.dry_run
        on_a_toy = trained and not (cfg.model or getattr(cfg, "init", None))  # far slower than a stand-in
        quiet = ["--eval-every=0", *["--sample-every=0"] * (not self.toy_samples)] if on_a_toy else []
        base = ["--base-model=fun-control/base"] if cfg.model == "fun-control" else []  # or its size is refused
        self.start(words, [*smaller(cfg), *quiet, *base])
        assert (output / "report.html" if trained else output).exists()

    def start(self, words, more):
        launcher.read(words).run(*more)

    def module(self, name, flags):
        """Benchmarks and the toys' scripts go through their parsers. test_tools.py runs those that need no GPU."""
        assert find_spec(name), f"there is no {name}"
        if name == "toy.animate" and not self.parses_only:
            run_module(name, flags)
            assert Path(flags[-1]).stat().st_size > 1000
        else:
            parse(name, flags)

    def install(self, wanted):
        """tests/package installs for real."""
        named = "".join((ROOT / name).read_text() for name in _requirements())
        for word in wanted:
            local = word.removeprefix("git+file://")
            assert word.startswith("-") or Path(local).exists() or re.search(rf"\b{re.escape(word)}\b", named), word

    def edit(self, diff):
        """Apply a diff whose hunks have no line numbers."""
        header, *hunks = re.split(r"^@@.*\n", diff, flags=re.MULTILINE)
        path = self.place / re.search(r"^\+\+\+ (\S+)", header, re.MULTILINE)[1]
        text = path.read_text()
        for hunk in hunks:
            lines = [line if line.strip() else " \n" for line in hunk.splitlines(keepends=True)]
            old, new = ("".join(line[1:] for line in lines if line[0] != skipped) for skipped in "+-")
            assert text.count(old) == 1, f"{path.name} does not have, once:\n{old}"
            text = text.replace(old, new)
        path.write_text(text)


def smaller(cfg):
    """The flags that make a command quick."""
    values = {name: getattr(cfg, name, None) for name in (*LIMITS, "frames", "sample_frames")}
    cut = {name: limit for name, limit in LIMITS.items() if (values[name] or 0) > limit}
    if hasattr(cfg, "lr"):
        cut["batch_size"] = min(cfg.batch_size, LIMITS["batch_size"])
        two_blocks = 8 * getattr(cfg, "block_frames", 3) - 3 + 4 * getattr(cfg, "independent_first_frame", False)
        cut |= {name: two_blocks for name in ("frames", "sample_frames") if (values[name] or 0) > two_blocks}
        cut |= {"switch_every": 1} if hasattr(cfg, "switch_every") else {}
    elif (values["frames"] or 0) > 45 and not getattr(cfg, "shot_blocks", ()):
        cut["frames"] = 45
    return [f"--{name.replace('_', '-')}={value}" for name, value in cut.items()]


def run_module(name, flags):
    with mock.patch.object(sys, "argv", [name, *map(str, flags)]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*found in sys.modules")
        runpy.run_module(name, run_name="__main__")


class _Parsed(BaseException):
    pass


def parse(name, flags):
    """Run a module until its parser, tyro's or argparse's, has accepted the flags."""

    def stopping(parser):
        def stop(target, *args, **options):
            if parser is cli and not isinstance(target, type):  # tyro would call a function
                target = mock.create_autospec(target)
            parser(target, *args, **options)
            raise _Parsed

        return stop

    cli = tyro.cli
    with (
        mock.patch.object(tyro, "cli", stopping(cli)),
        mock.patch.object(argparse.ArgumentParser, "parse_args", stopping(argparse.ArgumentParser.parse_args)),
        suppress(_Parsed),
    ):
        run_module(name, flags)
        pytest.fail(f"{name} did its work without a parser.")


def check_pytest(arguments):
    markers = (ROOT / "pyproject.toml").read_text()
    for before, word in zip(["", *arguments], arguments, strict=False):
        if before == "-m":
            assert all(f'"{mark}:' in markers for mark in set(re.findall(r"\w+", word)) - {"not", "and", "or"})
        elif word.startswith("tests"):
            path, _, test = word.partition("::")
            assert (ROOT / path).exists() and (not test or f"def {test}(" in (ROOT / path).read_text()), word


def check_hf(arguments):
    """Through the Hub client's own parser. Nothing is downloaded, and no other command does its work."""
    from huggingface_hub.cli import download, hf

    if arguments[0] != "download":
        assert hf.app([*arguments, "--help"], standalone_mode=False) == 0
        return
    with mock.patch.object(download, "snapshot_download", return_value=".") as fetch:
        hf.app(arguments, standalone_mode=False)
    assert fetch.call_args.kwargs["repo_id"] in (hub.FUN_CONTROL, *hub.VARIANTS)


def _requirements():
    return [name for name in os.listdir(ROOT) if name.startswith("requirements")]
