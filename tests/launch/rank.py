"""What runs in each process of a launch test: `python rank.py RECIPE [flags]`, or `main` in a forked process."""

import gc
import importlib
import json
import os
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch


def allow_sharding_on_a_cpu():
    """accelerate sets up FSDP and DeepSpeed only on accelerators; with this it does so over gloo."""
    from accelerate import DistributedType, PartialState

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = lambda self, *args, **kwargs: ("gloo", DistributedType.MULTI_GPU)
    if os.environ.get("ACCELERATE_USE_DEEPSPEED"):
        importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None  # a minute of compiling


def run_muon_in_fp32():
    """torch orthogonalises in bf16, whose rounding turns gradients 1e-7 apart into steps 4e-3 apart."""
    from torch.optim import _muon

    in_fp32 = mock.patch.object(torch.Tensor, "bfloat16", torch.Tensor.clone)
    _muon._zeropower_via_newtonschulz = in_fp32(_muon._zeropower_via_newtonschulz)


def first_moment(state):
    return state["exp_avg"] if "exp_avg" in state else state["momentum_buffer"]


def record_what_is_held(path):
    """After a role's first update, note its wrapper and the values in this process, as torch and DeepSpeed see them."""
    from reeltune.common.run import Role

    update, held = Role.update, {}

    def recording(role, *args, **options):
        stats = update(role, *args, **options)
        if role.name not in held and "skipped" not in stats:
            wrapper = role.model._modules.get("wrapper", role.model)
            local = [getattr(p, "ds_tensor", getattr(p, "_local_tensor", p)) for p in role.backend.raw.parameters()]
            held[role.name] = {
                "wrapper": [kind.__name__ for kind in type(wrapper).__mro__],
                "weights": sum(x.numel() for x in local)
                / sum(torch.Size(s).numel() for s in role.backend.shapes.values()),
                "moments": sum(first_moment(state).numel() for state in role.optimizer.state.values() if state)
                / sum(torch.Size(shape).numel() for shape in role.plan.shapes.values()),
                "processes": torch.distributed.get_world_size() if torch.distributed.is_initialized() else 1,
                "sequence": getattr(role.model, "sequence", role.backend.world.sequence).size,
                "copy": id(role.backend.raw),
            }
            path.write_text(json.dumps(held))
        return stats

    Role.update = recording


def main(argv, logs=None, env=None, hook=None):
    """`hook` is called with the rank before the recipe starts."""
    gc.freeze()  # a collection would copy every page of the parent's imports
    os.environ.update(env or {})
    rank = int(os.environ.get("RANK", 0))
    if logs:
        file = os.open(logs / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(file, 1)
        os.dup2(file, 2)
    torch.set_num_threads(1)
    sharded = os.environ.get("ACCELERATE_USE_FSDP") or os.environ.get("ACCELERATE_USE_DEEPSPEED")
    if sharded and not torch.cuda.is_available() and not os.environ.get("UNPATCHED"):
        allow_sharding_on_a_cpu()
    record_what_is_held(Path(logs or os.environ["LAUNCH_LOGS"]) / f"held{rank}.json")
    run_muon_in_fp32()
    if hook:
        hook(rank)
    sys.argv = list(argv)
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    main(sys.argv[1:])
