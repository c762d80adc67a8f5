"""What the manual and the source files point to exists: pages, headings, files and flags."""

import re
import runpy
from dataclasses import fields
from functools import cache
from urllib.parse import urlparse

import pytest
from accelerate.commands.launch import launch_command_parser

from tests.docs import pages
from tests.docs.launcher import ROOT

each_page = pytest.mark.parametrize("page", pages.PAGES, ids=pages.name)
FOLDERS = ("accelerate_configs", "benchmarks", "common", "docs", "kernels", "recipes", "tests", "toy")
TRAINERS = ("wan_lora", "wan22_moe_low_high_noise", "hunyuan_lora", "dmd_distill", "causal_forcing")
SUBJECTS = {
    "docs/models.md": TRAINERS[:3],
    "docs/models.md#wan-21-and-ti2v-5b": ["wan_lora"],
    "docs/models.md#wan-22s-two-experts": ["wan22_moe_low_high_noise"],
    "docs/models.md#fun-control": ["wan22_moe_low_high_noise"],
    "docs/models.md#hunyuanvideo": ["hunyuan_lora"],
    "docs/controls.md": TRAINERS[:3],
    "docs/footage.md": ["wan_lora"],
    "docs/footage.md#cut-and-caption": ["prepare_clips"],
    "docs/ltx2.md": ["ltx2_lora"],
    "docs/runs.md#length-and-optimizer": TRAINERS[:3],
    "docs/runs.md#keeping-and-naming-weights": TRAINERS[:3],
    "docs/runs.md#resuming": TRAINERS[:3],
    "docs/origins.md": ["generate"],
    "docs/origins.md#training-from-one": ["causal_forcing"],
    "docs/dmd.md": ["dmd_distill"],
    "docs/causal.md": ["causal_forcing"],
    "docs/sparse.md": ["wan_lora", "wan22_moe_low_high_noise", "dmd_distill"],
    "docs/sampling.md": ["generate"],
    "docs/sampling.md#converting-and-merging": ["convert_lora"],
    "docs/moving.md": ["wan_lora"],
    "docs/moving.md#distillation": ["dmd_distill"],
    "benchmarks/README.md#a-lora-step": ["benchmarks.lora_step"],
    "benchmarks/README.md#where-the-time-goes": ["benchmarks.lora_step", "benchmarks.dmd_step"],
    "benchmarks/README.md#quality-on-the-toy": ["benchmarks.quality"],
    "benchmarks/README.md#a-sparse-lora": ["wan_lora"],
}
"""The scripts that a page or section is about, all of which must have its flags. Elsewhere: every training recipe."""
UNCHECKED = ("hf ", "python motion_lora.py ")  # another project's program, and one that test_commands.py runs
SCRIPT = re.compile(r"accelerate launch|(?<=python -m )[\w.]+|\w+(?=\.py\b)")


@cache
def flags_of(script):
    """The flags of the launcher, of a module that `python -m` runs, or of a recipe."""
    if script == "accelerate launch":
        return set(launch_command_parser()._option_string_actions)
    found = [ROOT / f"{script.replace('.', '/')}.py"] if "." in script else ROOT.glob(f"recipes/**/{script}.py")
    flags = {"--help"}
    for path in found:
        config = runpy.run_path(str(path)).get("Config")
        for field in fields(config) if config else ():
            name = field.name.replace("_", "-")
            flags |= {f"--{name}", f"--no-{name}"} if field.type is bool else {f"--{name}"}
        flags |= set(re.findall(r'add_argument\("(--[\w-]+)', path.read_text()))
    return flags


@each_page
def test_flags_belong_to_the_right_script(page):
    """A command's flags are those of its script. A flag in text may also be one of a script that its passage names."""
    wrong = []
    for section, code in pages.passages(page):
        subjects = SUBJECTS.get(f"{pages.name(page)}#{section}") or SUBJECTS.get(pages.name(page), TRAINERS)
        nearby = set.intersection(*map(flags_of, subjects)).union(*map(flags_of, SCRIPT.findall(" ".join(code))))
        for text in (text for text in code if not text.startswith(UNCHECKED)):
            known = set().union(*map(flags_of, SCRIPT.findall(text))) or nearby
            for flag in re.findall(r"(?<![\w-])--[a-z][\w*-]*", re.sub(r'".*?"', "", text)):
                if not any(re.fullmatch(flag.replace("*", ".+"), name) for name in known):
                    wrong.append(f"{flag} in #{section}")
    assert wrong == []


@each_page
def test_links_resolve(page):
    for url in (url for url in map(urlparse, pages.links(page)) if not url.scheme):
        target = (page.parent / url.path).resolve() if url.path else page
        assert target.exists(), url.path
        assert not url.fragment or url.fragment in {passage.section for passage in pages.passages(target)}, url


def test_files_that_pages_and_sources_name_exist():
    sources = [path for folder in FOLDERS if folder != "tests" for path in (ROOT / folder).rglob("*")]
    named = re.compile(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w./*-]*(?:\.(?:py|yaml|md|gif)\b|/(?=`))")
    texts = {path: path.read_text() for path in (*pages.PAGES, *sources) if path.suffix in (".md", ".py", ".yaml")}
    found = [(pages.name(path), name) for path, text in texts.items() for name in named.findall(text)]
    assert [(path, name) for path, name in found if not any(ROOT.glob(name))] == []


def test_every_page_and_every_config_is_listed():
    readme, *others = pages.PAGES
    assert set(map(pages.name, others)) <= set(pages.links(readme))
    code = [text for passage in pages.passages(ROOT / "docs/models.md") for text in passage.code]
    listed = [set(ROOT.glob(f"recipes/configs/{text}")) for text in code if re.fullmatch(r"[\w.*]+\.yaml", text)]
    assert all(listed) and set().union(*listed) == set(ROOT.glob("recipes/configs/*"))
