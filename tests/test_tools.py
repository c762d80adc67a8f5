"""The benchmarks and the toys' scripts that need no GPU, at a size too small to measure anything."""

import re
import shutil

import pytest
from PIL import Image

from benchmarks import data, quality
from reeltune import ASSETS
from tests.docs.launcher import ROOT, Start

QUICK = "--steps 2 --batch-size 2 --sample-every 0 --eval-every 0"


@pytest.mark.parametrize("part, pattern", [("demo", "demo/*.txt"), ("hints", "*/reeltune.json")])
def test_the_bundled_captions_and_settings_are_what_the_script_makes(part, pattern, tmp_path):
    assets = shutil.copytree(ASSETS, tmp_path / "assets", ignore=shutil.ignore_patterns("demo", "reeltune.json"))
    Start(str(ROOT / "toy/make.py"), [part]).run("--assets", assets)
    made, bundled = ({p.relative_to(root): p.read_text() for p in root.glob(pattern)} for root in (assets, ASSETS))
    assert made == bundled != {}


@pytest.mark.exhaustive
def test_a_runs_samples_become_an_animation(tmp_path):
    Start(str(ROOT / "recipes/wan_lora.py"), QUICK.split()).run("--sample-every=2", "--output", tmp_path / "run")
    Start(str(ROOT / "toy/animate.py"), []).run(tmp_path / "run", tmp_path / "demo.gif")
    assert Image.open(tmp_path / "demo.gif").n_frames == 33


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "row, missed",
    [
        ("lora", ["concept after"]),
        ("hunyuan", ["concept after"]),
        ("experts", ["concept after"]),
        ("sparse", ["dense, 49x128x128"]),
        ("precision", ["LoRA, bf16", "full, bf16"]),
    ],
)
def test_the_quality_benchmark_fails_a_run_that_is_too_short_to_learn(row, missed, capsys):
    with pytest.raises(SystemExit, match=r"^1$"):
        quality.main(quality.Config(rows=(row,), samples=2, flags=QUICK))
    assert re.findall(r"^MISS \w+, (.*?):", capsys.readouterr().out, re.MULTILINE) == missed


@pytest.mark.exhaustive
def test_the_quality_benchmark_judges_a_student_and_its_teacher(tmp_path):
    bench = quality.Bench(quality.Config(samples=2, flags=QUICK), tmp_path)
    measured = {line.what: line.measured for line in quality.dmd(bench)}
    assert measured["teacher, 50 steps"].follows == 1 and 0.5 < measured["student"].sharpness < 1


@pytest.mark.exhaustive
def test_the_data_benchmark_starts_on_every_row(tmp_path, capsys):
    data.rows(tmp_path, [20, 40])
    assert re.findall(r": (\d+) samples, first batch", capsys.readouterr().out) == ["20", "20", "40", "40"]
