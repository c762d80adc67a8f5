"""Reading run folders from their files alone, and saying whether two of them trained the same model."""

import json
import math

import av
import numpy as np
import pytest
import torch
from safetensors.torch import load_file


def metrics(folder):
    """The lines of metrics.jsonl, without what depends on the machine."""
    lines = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    return [{k: v for k, v in line.items() if k not in ("seconds", "memory_gib")} for line in lines]


def checkpoints(folder):
    return sorted((folder / "checkpoints").glob("step-*"))


def state(checkpoint):
    """(role, kind) to all its values as one vector, in the order of the parameters' names."""
    shards = {}
    for path in (checkpoint / "state").glob("rank*"):
        for key, values in load_file(path).items():
            name, start = key.split("@")
            role, parameter, kind = name.split("/")
            shards.setdefault((role, kind), []).append((parameter, int(start), values))
    whole = {key: torch.cat([v for *_, v in sorted(parts, key=lambda p: p[:2])]) for key, parts in shards.items()}
    roles = json.loads((checkpoint / "checkpoint.json").read_text())["roles"]
    for (role, kind), values in whole.items():
        shapes = roles[role]["shapes"].values()
        if kind == "variance":  # Adafactor factors that of matrices
            shapes = [shape for shape in shapes if len(shape) == 1]
        assert values.dtype == torch.float32 and len(values) == sum(map(math.prod, shapes))
    return whole


def updates(checkpoint):
    return {k: role["updates"] for k, role in json.loads((checkpoint / "checkpoint.json").read_text())["roles"].items()}


def exported(folder):
    paths = [*folder.glob("lora/**/*.safetensors"), *folder.glob("model/transformer*/*.safetensors")]
    paths += folder.glob("extras/*.safetensors")
    return {(str(path.relative_to(folder)), k): v for path in sorted(paths) for k, v in load_file(path).items()}


def distance(ours, theirs, scale):
    """Relative L2; 0 where both are exactly the same."""
    error = (ours.double() - theirs.double()).norm().item()
    return error and error / scale.double().norm().item()


def errors(folder, reference):
    """How far a run is from its reference: in its numbers, its gradients (first moments) and its weights."""
    ours, theirs = metrics(folder), metrics(reference)
    assert [line.keys() for line in ours] == [line.keys() for line in theirs]
    pairs = [(a[name], b[name]) for a, b in zip(ours, theirs, strict=True) for name in a]
    found = {"metrics": max(abs(a - b) / abs(b) if a != b else 0.0 for a, b in pairs), "gradient": 0.0, "change": 0.0}

    first = state(checkpoints(reference)[0])
    ours, theirs = state(checkpoints(folder)[-1]), state(checkpoints(reference)[-1])
    assert ours.keys() == theirs.keys()
    assert updates(checkpoints(folder)[-1]) == updates(checkpoints(reference)[-1])
    for key, values in theirs.items():
        if key[1] in ("exp_avg", "momentum_buffer"):
            found["gradient"] = max(found["gradient"], distance(ours[key], values, values))
        elif key[1] in ("weight", "ema"):
            assert not torch.equal(values, first[key]), f"{key} never moved"
            found["change"] = max(found["change"], distance(ours[key], values, values - first[key]))
    return found


def assert_same_training(folder, reference):
    found = errors(folder, reference)
    print(f"errors against one process: {found}")
    assert found["metrics"] <= 1e-5 and found["gradient"] <= 1e-5 and found["change"] <= 1e-3, found

    ours, theirs, first = exported(folder), exported(reference), exported(checkpoints(reference)[0])
    assert theirs and {k: v.shape for k, v in ours.items()} == {k: v.shape for k, v in theirs.items()}
    ours, theirs, first = (torch.cat([x[key].flatten() for key in theirs]) for x in (ours, theirs, first))
    assert distance(ours, theirs, theirs - first) <= 1e-3

    for path in reference.glob("samples/*/*.mp4"):
        ours = folder / path.relative_to(reference)
        assert ours.with_suffix(".txt").read_text() == path.with_suffix(".txt").read_text()
        assert np.abs(_frames(ours) - _frames(path)).mean() < 1


def assert_as_close_as_one_process(folder, plain, exact):
    """In bf16 no two layouts agree closely. Each may be twice as far from the fp32 run as `plain` bf16 is."""
    ours, allowed = errors(folder, exact), errors(plain, exact)
    print(f"errors against fp32: {ours}; one process in bf16: {allowed}")
    assert allowed["gradient"] > 1e-4, "the bf16 reference ran in fp32"
    # The worst of a few logged numbers can be tiny by luck, so it is never held to less than bf16's own rounding.
    allowed["metrics"] = max(allowed["metrics"], 2**-8)
    assert all(ours[name] <= 2 * allowed[name] for name in ours), (ours, allowed)


def assert_identical(folder, reference):
    assert metrics(folder) == metrics(reference)
    ours, theirs = state(checkpoints(folder)[-1]), state(checkpoints(reference)[-1])
    assert ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)
    ours, theirs = exported(folder), exported(reference)
    assert theirs and ours.keys() == theirs.keys() and all(torch.equal(ours[key], theirs[key]) for key in theirs)


def assert_layout(held, layout, sp, full):
    """A launch can exit with 0 as unconnected, unwrapped copies: look at what each process really held."""
    assert len(held) == layout.processes
    whole_adapters = layout.wrapper == "FullyShardedDataParallel" and not full
    for role in (role for process in held for role in process.values()):
        assert (role["processes"], role["sequence"]) == (layout.processes, sp)
        assert layout.wrapper is None or layout.wrapper in role["wrapper"]
        assert role["weights"] == pytest.approx(1 / layout.weight_shards, abs=0.15 if whole_adapters else 0.03)
        assert role["moments"] == pytest.approx(1 if whole_adapters else 1 / layout.state_shards, abs=0.03)


def _frames(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(float)
