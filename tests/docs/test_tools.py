"""The manual's benchmarks and toy scripts that need no GPU, run for real at a size too small to measure anything."""

import re
import shlex
import shutil

import pytest

from reeltune import ASSETS
from tests.docs import inputs, pages, reader

QUICK = "--steps 2 --batch-size 2 --sample-every 0 --eval-every 0"
SMALL = {
    r"toy\.make (demo|hints)": ["--assets", "assets"],
    r"benchmarks\.data rows": ["--rows", "20", "40"],
    r"benchmarks\.data long": [],
    r"benchmarks\.quality (toy|lora|hunyuan|experts|sparse|dmd|precision)": ["--samples", "2", f"--flags={QUICK}"],
}
"""The flags that cut each down. The others need a GPU, and go through their parsers in test_commands.py."""


def documented():
    found = {}
    for page in pages.PAGES:
        lines = [line for block in pages.blocks(page) for line in block.text.splitlines()] + pages.spans(page)
        for line in lines:
            if command := re.search(r"python -m (\S.*)", line):
                words = [inputs.PLACEHOLDERS.get(word, word) for word in shlex.split(command[1], comments=True)]
                for pattern, small in SMALL.items():
                    if re.fullmatch(pattern, " ".join(words[:2])):
                        found.setdefault(" ".join(words[:2]), [*words, *small])
    slow = pytest.mark.exhaustive
    return [pytest.param(w, id=name, marks=[] if name.startswith("toy") else [slow]) for name, w in found.items()]


@pytest.mark.parametrize("words", documented())
def test_a_tool_runs_on_a_cpu(words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    if words[0] == "toy.make":
        shutil.copytree(ASSETS, "assets", ignore=shutil.ignore_patterns("demo", "reeltune.json"))
        reader.run_module(words[0], words[1:])
        pattern = {"demo": "demo/*.txt", "hints": "*/reeltune.json"}[words[1]]
        made, bundled = (
            {p.relative_to(f): p.read_text() for p in f.glob(pattern)} for f in (tmp_path / "assets", ASSETS)
        )
        assert made == bundled
        return
    try:
        reader.run_module(words[0], words[1:])
    except SystemExit as stop:
        assert stop.code in (0, 1)  # at this size, a target may be missed
    assert re.search(r"^(ok|met|MISS)", capsys.readouterr().out, re.MULTILINE)
