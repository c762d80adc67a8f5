"""What the manual points to exists: pages, headings, files and flags."""

import re
import runpy
from dataclasses import fields
from functools import cache
from urllib.parse import urlparse

import pytest

from tests.configs import hub
from tests.docs import pages
from tests.docs.launcher import ROOT

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=pages.name)
RECIPES = sorted((ROOT / "recipes").glob("*.py"))
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*\*?")


@cache
def flags_of(recipe):
    config = runpy.run_path(str(recipe))["Config"]
    names = [field.name for field in fields(config)] + [f"no_{f.name}" for f in fields(config) if f.type is bool]
    return {"--help", *("--" + name.replace("_", "-") for name in names)}


@cache
def launcher_flags():
    from accelerate.commands import launch

    return set(launch.launch_command_parser()._option_string_actions)


@cache
def tool_flags():
    """Read from the text of the benchmarks and the toys' scripts: dataclass fields, and argparse's options."""
    text = "\n".join(path.read_text() for folder in ("benchmarks", "toy") for path in (ROOT / folder).glob("*.py"))
    names = ["--" + name.replace("_", "-") for name in re.findall(r"^    (\w+): ", text, re.MULTILINE)]
    return {*names, *(name.replace("--", "--no-") for name in names), *re.findall(r'add_argument\("(--[\w-]+)', text)}


@each_page
def test_links_resolve(page):
    for link in pages.links(page):
        url = urlparse(link)
        if not url.scheme:
            target = (page.parent / url.path).resolve() if url.path else page
            assert target.exists(), link
            assert not url.fragment or url.fragment in pages.anchors(target), link


@each_page
def test_named_flags_exist(page):
    known = launcher_flags().union(*map(flags_of, RECIPES))
    if page.name not in ("README.md", "moving.md"):
        known |= tool_flags()
    for span in pages.spans(page):
        if not span.startswith(("pip ", "hf ", "pytest ", "git ")):
            for flag in FLAG.findall(span):
                assert flag in known or (flag[-1] == "*" and any(k.startswith(flag[:-1]) for k in known)), span


@each_page
def test_named_files_and_models_exist(page):
    text = page.read_text(encoding="utf-8")
    folders = "recipes|accelerate_configs|benchmarks|tests|common|kernels|toy|docs"
    for path in re.findall(rf"(?<![\w/.-])(?:{folders})/[\w./*-]*\.(?:py|yaml|md|json)\b", text):
        assert any(ROOT.glob(path)), path
    for name in re.findall(r"(?:Wan-AI|hunyuanvideo-community|alibaba-pai)/[\w.-]*\w", text):
        assert name in (hub.FUN_CONTROL, *hub.VARIANTS), name


def test_the_readme_leads_to_every_page_and_runs_every_training_recipe():
    readme, *others = pages.PAGES
    assert {f"docs/{page.name}" for page in others} <= {urlparse(link).path for link in pages.links(readme)}
    commands = "".join(block.text for block in pages.blocks(readme))
    assert not [recipe.name for recipe in RECIPES if recipe.name not in commands and recipe.stem != "convert_lora"]


def test_the_list_of_configs_is_whole():
    folder = ROOT / "recipes" / "configs"
    patterns = [span for span in pages.spans(ROOT / "docs" / "models.md") if re.fullmatch(r"[\w.*]+\.yaml", span)]
    assert all(any(folder.glob(pattern)) for pattern in patterns)
    assert {path for pattern in patterns for path in folder.glob(pattern)} == set(folder.iterdir())
