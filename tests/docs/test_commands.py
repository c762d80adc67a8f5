"""Every command and every piece of Python in the manual, found in the pages themselves."""

import json
import re
from contextlib import chdir

import pytest
import yaml

from tests.configs import hub
from tests.docs import inputs, pages
from tests.docs.reader import Reader

PROGRAMS = re.compile(r"(\w+=\S+ )*(python|accelerate launch|make|pip install|pytest|hf) \S")
DATA = {"json": json.loads, "yaml": yaml.safe_load, "csv": str, "text": str, "mermaid": str, "": str}


@pytest.fixture(scope="module")
def given(tmp_path_factory):
    folder = tmp_path_factory.mktemp("manual")
    inputs.write_hub(folder / "hub")
    inputs.write_files(folder / "files", folder / "hub")
    return folder


@pytest.fixture
def reader(given, tmp_path, monkeypatch):
    hub.use(given / "hub", monkeypatch)
    monkeypatch.setenv("WANDB_MODE", "offline")
    return Reader(tmp_path, given / "files")


def follow(reader, page):
    names = inputs.Names(page)
    reader.toy_samples = "toy.animate" in page.read_text(encoding="utf-8")
    for language, text in pages.blocks(page):
        if language in pages.SHELLS:
            reader.type(text)
        elif language == "python":
            with chdir(reader.place):
                exec(compile(text, page.name, "exec"), names)
        elif language == "diff":
            reader.edit(text)
        else:
            DATA[language](text)
            assert not any(map(PROGRAMS.match, text.splitlines())), f"a command outside a bash fence:\n{text}"


@pytest.mark.timeout(600)  # a command that escapes being cut down would run for days
@pytest.mark.parametrize("page", [page for page in pages.PAGES if pages.blocks(page)], ids=pages.name)
def test_a_page_can_be_followed_from_top_to_bottom(page, reader):
    follow(reader, page)


def is_command(span):
    """With `...`, or without a script, it is no whole one."""
    partial = "..." in span.replace('"..."', "") or (span.startswith("accelerate") and ".py" not in span)
    return PROGRAMS.match(span) and not partial


IN_TEXT = {f"{page.name}: {span}": span for page in pages.PAGES for span in pages.spans(page) if is_command(span)}


@pytest.mark.parametrize("command", IN_TEXT.values(), ids=IN_TEXT)
def test_a_command_in_running_text_is_accepted(command, reader):
    reader.parses_only = True
    reader.type(command)


@pytest.mark.parametrize(
    "command",
    [
        "python recipes/wan_lora.py --no-such-flag",
        "python recipes/wan_lora.py --model Wan-AI/Wan2.1-T2V-1.3B --data clips/",
        "python recipes/generate.py --run runs/never-made --prompt red",
        "python recipes/gone.py",
        "accelerate launch --config_file accelerate_configs/gone.yaml recipes/wan_lora.py",
        "accelerate launch --config_file accelerate_configs/ddp.yaml recipes/wan_lora.py --sp-size 4",
        "python -m benchmarks.lora_step --no-such-flag",
        "python -m benchmarks.gone",
        "pytest tests/gone",
        "make gone",
        "pip install -r gone.txt",
        "hf download nobody/nothing",
        "unknown-program",
    ],
)
def test_a_broken_command_is_noticed(command, reader):
    with pytest.raises((AssertionError, SystemExit, FileNotFoundError)):
        reader.type(command)
