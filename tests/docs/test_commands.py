"""The commands of the README and docs/footage.md, and the Python in docs/editing.md, run on tiny models."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from tests import film, tiny, tiny_hunyuan
from tests.configs import hub
from tests.docs import launcher, pages
from tests.docs.launcher import ROOT
from tests.flags import override
from tests.ltx2 import models as ltx2

QUICK = ["--steps=2", "--batch-size=1", "--eval-every=0", "--sample-every=0"]


def losses(run):
    return [json.loads(line)["loss"] for line in Path(run, "metrics.jsonl").read_text().splitlines()]


def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """Tiny models stand in for the released ones in the Hub's cache. `make demo` runs as the command in its rule."""
    hints = json.dumps({"height": 32, "width": 32, "frames": 21, "sample_steps": 2})
    for name in (hub.WAN_1_3B, hub.T2V_A14B, hub.HUNYUAN):
        folder = hub.snapshot(tmp_path / "hub", name)
        tiny_hunyuan.hunyuan_folder(folder) if name == hub.HUNYUAN else tiny.wan_folder(folder, hub.VARIANTS[name])
        (folder / "reeltune.json").write_text(hints)
    ltx2.pipeline_folder(hub.snapshot(tmp_path / "hub", "diffusers/LTX-2.3-Diffusers"))
    hub.use(tmp_path / "hub", monkeypatch)
    tiny.clip_folder(tmp_path / "clips", count=2, frames=21, size=32)
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    monkeypatch.chdir(tmp_path)

    demo = re.search(r'^demo:.*\n.*/(accelerate)"(.*)\\\n(.*)\$\(ARGS\)', (ROOT / "Makefile").read_text(), re.M)
    commands = [line for block in pages.blocks(ROOT / "README.md", "bash") for line in pages.commands(block)]
    assert [command.strip() for command in commands[:2]] == ["make demo", "make test"]
    for command in ("".join(demo.groups()), *commands[2:]):
        start = launcher.read(shlex.split(command))
        output = start.config().output
        if start.script == "recipes/generate.py":
            start.run()
            assert output.stat().st_size > 1000
        else:
            # The demo gets these clips too, since its own take long to encode. A config sets a full size.
            small = ["--frames=21", "--height=32", "--width=32"] if "--config" in start.flags else []
            start._replace(flags=override(start.flags, [*QUICK, *small, "--data=clips"])).run()
            assert [loss > 0 for loss in losses(output)] == [True, True]
            assert any(output.glob("lora/**/comfyui.safetensors")) and (output / "report.html").is_file()


def test_the_page_from_footage_to_a_shared_lora_runs(hub_server, tmp_path, monkeypatch):
    folder = tiny.wan_folder(tmp_path / "model")
    (folder / "reeltune.json").write_text('{"sample_steps": 2}')
    film.write(tmp_path / "footage/film.mp4", np.concatenate([film.shot(index, 14, height=48) for index in range(5)]))
    (tmp_path / "recipes").symlink_to(ROOT / "recipes")
    monkeypatch.chdir(tmp_path)
    small = ["--steps=2", "--frames=5", "--height=32", "--width=32", "--sample-steps=1", f"--model={folder}"]
    more = {"prepare_clips": ["--captioner=none"], "wan_lora": small, "generate": []}
    for block in pages.blocks(ROOT / "docs/footage.md", "bash"):
        for command in pages.commands(block):
            start = launcher.read(shlex.split(command))
            start.run(*more[Path(start.script).stem])
    assert len(list(Path("clips").glob("*.mp4"))) == 5 and Path("runs/style/best/lora").is_dir()
    assert Path("compare/index.html").read_text().count("<video") == len(list(Path("compare").glob("*.mp4"))) >= 4
    pushed = hub_server.repositories["you/my-style"]
    assert (
        pushed["private"] and b"ohwx" in pushed["files"]["README.md"] and "lora/comfyui.safetensors" in pushed["files"]
    )


def test_the_editing_pages_recipe_and_each_change_to_it_do_what_it_says(tiny_wan, clips, tmp_path, monkeypatch):
    page = ROOT / "docs/editing.md"
    recipe, optimizer, head, columns = pages.blocks(page, "python")
    monkeypatch.chdir(tmp_path)
    small = [*QUICK, f"--model={tiny_wan}", "--height=32", "--width=32", "--frames=9", "--lr=1e-2"]

    def train(output, change="", *flags):
        Path("motion_lora.py").write_text(recipe.replace("if __name__", f"{change}\nif __name__"))
        launcher.read(shlex.split(pages.blocks(page, "bash")[0])).run(*small, f"--output={output}", *flags)
        return losses(output)

    data = f"--data={clips}"
    launcher.Start(str(ROOT / "recipes/wan_lora.py"), small).run(data, "--shift=3", "--output=stock")
    stock, weighted = losses("stock"), train("motion", "", data)
    assert train("no-motion", "", data, "--motion-weight=0") == pytest.approx(stock, rel=1e-5)
    assert weighted[0] > 1.2 * stock[0]
    first, second = train("optimizer", optimizer, data)
    assert first == weighted[0] and second != pytest.approx(weighted[1], rel=1e-4)
    assert train("head", head, data)[0] > stock[0] and Path("head/extras/head.safetensors").is_file()

    rows = [{"video": str(v), "caption": v.with_suffix(".txt").read_text(), "reward": 2} for v in clips.glob("*.mp4")]
    Path("rewards.jsonl").write_text("\n".join(map(json.dumps, [*rows, rows[0] | {"caption": "bad", "reward": -9}])))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")
    assert train("columns", columns)[0] == pytest.approx(2 * stock[0], rel=1e-5)
    launcher.Start(str(ROOT / "recipes/generate.py"), ["--run=head", "--prompt=a ball", "--steps=2"]).run()
    assert Path("out.mp4").stat().st_size > 1000
