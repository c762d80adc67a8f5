"""Record a release: PYTHONPATH=CHECKOUT/src python -m tests.released.record COMMIT

It fills the folder COMMIT from the checkout of that release, whose library and recipes do the work.
Run it only to add to what is recorded, never to make a failing test pass.
"""

import json
import shutil
import sys
import tarfile
import tempfile
from pathlib import Path

from safetensors.torch import load_file, save_file

import reeltune
from tests import tiny, tiny_hunyuan
from tests.causal import scenes
from tests.released import stored, surface

RECIPES = Path(reeltune.__file__).resolve().parents[2] / "recipes"


def write_inputs(root):
    tiny.wan_folder(root / "wan", num_layers=1, attention_head_dim=8, ffn_dim=16)
    tiny_hunyuan.hunyuan_folder(root / "hunyuan", num_attention_heads=1, num_single_layers=1)
    for file in root.rglob("*.safetensors"):  # coarse weights compress well
        save_file({name: (x * 16).round() / 16 + 0 for name, x in load_file(file).items()}, file, {"format": "pt"})
    tiny.clip_folder(root / "clips", count=2)
    scenes.unequal(root / "scenes", 32)


def anonymous(entry):
    if entry.name.endswith((".lock", "report.html", "__pycache__")):
        return None
    return entry.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)


def main(target):
    target.mkdir(exist_ok=True)
    described = surface.describe(RECIPES)
    (target / "surface.json").write_text(one_entry_a_line(described))
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder).resolve()
        write_inputs(root)
        shutil.copytree(RECIPES, root / "recipes")
        for name in stored.RUNS:
            stored.train(root, RECIPES, name, stored.STOPPED)
        expected, keys = {}, {}
        for name in stored.RUNS:
            run = root / "runs" / name
            shutil.copytree(run, root / "kept")
            with stored.random_keys() as found:
                expected[name] = stored.outcome(stored.train(root, RECIPES, name, stored.CONTINUED))
            keys[name] = sorted(found)
            shutil.rmtree(run)
            (root / "kept").rename(run)
        (root / "expected.json").write_text(json.dumps(expected))
        (target / "random_keys.json").write_text(one_entry_a_line(keys))
        stored.relocate(root, root, stored.PLACE)
        with tarfile.open(target / "stored.tar.xz", "w:xz") as archive:
            for path in sorted(root.iterdir()):
                archive.add(path, path.name, filter=anonymous)


def one_entry_a_line(value, depth=0):
    if not isinstance(value, dict) or not value or "default" in value:
        return json.dumps(value)
    lines = (f"{' ' * (depth + 1)}{json.dumps(k)}: {one_entry_a_line(v, depth + 1)}" for k, v in value.items())
    return "{\n" + ",\n".join(lines) + f"\n{' ' * depth}}}" + "\n" * (depth == 0)


if __name__ == "__main__":
    main(stored.HERE / sys.argv[1])
