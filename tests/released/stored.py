"""The small runs that a release wrote, and the folder that holds them with their models, clips and cache."""

import json
import runpy
import tarfile
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

from reeltune.common import rng
from reeltune.common.run import cli

HERE = Path(__file__).parent
RELEASES = ("198f81f", "a2df84b")
"""Oldest first. Each has a folder here."""
PLACE = "@ROOT@"
"""Stands for the folder's own path in its text files."""
STOPPED, CONTINUED = 2, 5

_USUAL = "--cache {0}/cache --height 32 --width 32 --rank 2 --lr 1e-2 --sample-every 0 --eval-every 0"
_WAN = "--model {0}/wan --data {0}/clips --frames 9 --lora-targets attn1.to_q attn2.to_v"
_CAUSAL = "--model {0}/wan --data {0}/scenes --frames 21 --lora-targets attn1.to_q attn2.to_v --block-frames 2"
_ERRORS = "--error-recycling --error-buckets 2 --error-entries 3 --error-clean 0"
RUNS = {
    "lora": ("wan_lora.py", f"{_WAN} --ema-decay 0.5 --alpha 4"),
    "experts": ("wan22_moe_low_high_noise.py", f"{_WAN} --switch-every 1"),
    "hunyuan": ("hunyuan_lora.py", "--model {0}/hunyuan --data {0}/clips --frames 9 --lora-targets to_q"),
    "dmd": ("dmd_distill.py", f"{_WAN} --generator-every 2"),
    "causal": ("causal_forcing.py", f"{_CAUSAL} {_ERRORS} --solver-steps 2"),
    "ode": ("causal_forcing.py", f"{_CAUSAL} --stage ode --init {{0}}/runs/causal --ode-clips 2 --solver-steps 4"),
    "consistency": ("causal_forcing.py", f"{_CAUSAL} --stage consistency --init {{0}}/runs/causal --solver-steps 4"),
    "forcing": ("causal_forcing.py", f"{_CAUSAL} --stage dmd --init {{0}}/runs/ode --generator-every 2"),
}
NOT_RECORDED = {"198f81f": ("consistency", "forcing")}


def call(script, flags):
    recipe = runpy.run_path(str(script))
    recipe["main"](cli.parse(recipe["Config"], flags.split()))


def train(root, recipes, name, steps):
    recipe, flags = RUNS[name]
    call(recipes / recipe, f"{_USUAL} {flags} --output {{0}}/runs/{name} --steps {steps}".format(root))
    return root / "runs" / name


def outcome(run):
    """Each step's losses and gradient norms, and the norm of each exported tensor."""
    from safetensors.torch import load_file

    numbers = {}
    for line in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()):
        numbers |= {f"{key} at {line['step']}": line[key] for key in line if key.endswith(("loss", "grad_norm"))}
    for file in sorted(run.glob("lora/**/pytorch_lora_weights.safetensors")):
        numbers |= {f"{file.parent.name} {key}": value.norm().item() for key, value in load_file(file).items()}
    return numbers


@contextmanager
def random_keys():
    """Collects the text in every key that seeds random numbers, such as "critic noise"."""
    found, generator = set(), rng.generator

    def spy(*key):
        found.update(part for part in key if isinstance(part, str))
        return generator(*key)

    with mock.patch.object(rng, "generator", spy):
        yield found


def relocate(root, old, new):
    for path in (*root.glob("runs/**/*.json"), *root.glob("runs/*/*.yaml"), *root.glob("cache/**/*.json")):
        path.write_text(path.read_text().replace(str(old), str(new)))


def unpack(root, release):
    with tarfile.open(HERE / release / "stored.tar.xz") as archive:
        archive.extractall(root, filter="data")
    relocate(root, PLACE, root)
    return root
