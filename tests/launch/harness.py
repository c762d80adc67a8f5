"""Launching a recipe on several ranks without paying for the imports each time.

The ranks are forked from one process that has imported everything. Their environment is what accelerate's own
launcher code derives from the YAML. `accelerate_launch` is the slow, real thing.
"""

import json
import multiprocessing.connection
import multiprocessing.forkserver
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from unittest import mock

import torch

from tests.launch import rank

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "accelerate_configs"

_DEEPSPEED = ["deepspeed", "deepspeed.runtime.zero.stage3", "deepspeed.module_inject.auto_ep_layer"]
_PRELOAD = [
    *("reeltune.common.run", "reeltune.common.models.wan", "reeltune.common.models.hunyuan", "datasets", "tyro"),
    *("transformers.integrations.deepspeed", "transformers.models.umt5.modeling_umt5", "torch._dynamo"),
    *("diffusers.schedulers.scheduling_unipc_multistep", "diffusers.models.autoencoders.autoencoder_kl_wan"),
    *(_DEEPSPEED if find_spec("deepspeed") else []),
    "tests.launch.preload",
]
_CPU = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Layout:
    """A way to launch, and what each process must then hold of the weights and of the optimizer's state."""

    yaml: Path
    processes: int = 2
    wrapper: str | None = None
    weight_shards: int = 1
    state_shards: int = 1
    launcher: tuple[str, ...] = ()


SINGLE = Layout(CONFIGS / "single_gpu.yaml", 1)


def free_port():
    """Below the range from which the system picks, so that no other test's connection takes it meanwhile."""
    while True:
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", random.SystemRandom().randrange(15000, 30000)))
            return probe.getsockname()[1]


def launcher_arguments(layout):
    words = ["--config_file", layout.yaml, "--num_processes", layout.processes, *layout.launcher]
    return [str(word) for word in (*words, "--main_process_ip", "127.0.0.1", "--main_process_port", free_port())]


def launcher_environment(layout):
    from accelerate.commands import launch

    arguments = launch.launch_command_parser().parse_args([*launcher_arguments(layout), "recipe.py"])
    arguments, defaults, _ = launch._validate_launch_command(arguments)
    if arguments.use_deepspeed:
        arguments.deepspeed_fields_from_accelerate_config = ",".join(defaults.deepspeed_config)
        return launch.prepare_deepspeed_cmd_env(arguments)[1]
    if arguments.use_fsdp or arguments.multi_gpu:
        return launch.prepare_multi_gpu_env(arguments)
    return {k: v for k, v in launch.prepare_simple_launcher_cmd_env(arguments)[1].items() if "MASTER" not in k}


def forking(preload=_PRELOAD, env=_CPU):
    """A multiprocessing context whose processes start with everything imported. The first call sets it up."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(preload)
    with mock.patch.dict(os.environ, env):
        multiprocessing.forkserver.ensure_running()
    return context


@cache
def gpu_context():
    """Forking too, unless the server has touched CUDA or was set up for the CPU: then each process imports anew."""
    context = forking([name for name in _PRELOAD if name not in _DEEPSPEED], {"PYTORCH_NVML_BASED_CUDA_CHECK": "1"})
    probe = context.Process(target=torch.cuda.init)
    probe.start()
    probe.join()
    return multiprocessing.get_context("spawn") if probe.exitcode else context


class Launch:
    """The running ranks of one launch. No launcher watches them, as with one process on each of several machines."""

    def __init__(self, layout, argv, hook=None, env=None, gpu=False):
        self._logs = tempfile.TemporaryDirectory()
        self.logs = Path(self._logs.name)
        shared = launcher_environment(layout) | _CPU
        port = free_port()
        context = gpu_context() if gpu else forking()
        self.processes = []
        for index in range(layout.processes):
            own = {"RANK": index, "WORLD_SIZE": layout.processes, "LOCAL_RANK": index}
            own |= {"LOCAL_WORLD_SIZE": layout.processes, "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port}
            if gpu:  # NCCL refuses two ranks on one GPU unless they seem to be on two machines
                shared.pop("CUDA_VISIBLE_DEVICES", None)
                own |= {"LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1, "NCCL_HOSTID": f"host{index}"}
                own |= {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": 1}
            own = {name: str(value) for name, value in own.items()} if layout is not SINGLE else {}
            arguments = ([str(word) for word in argv], self.logs, shared | own | (env or {}), hook)
            self.processes.append(context.Process(target=rank.main, args=arguments))
            self.processes[-1].start()

    def wait(self, timeout=240):
        """The exit codes. A rank that outlasts `timeout` is killed, and fails the test."""
        deadline = time.monotonic() + timeout
        while (left := deadline - time.monotonic()) > 0 and (running := [p for p in self.processes if p.is_alive()]):
            multiprocessing.connection.wait([process.sentinel for process in running], left)
            if any(process.exitcode for process in self.processes):
                deadline = min(deadline, time.monotonic() + 30)  # NCCL would wait for the failed rank
        codes = [process.exitcode for process in self.processes]
        self.kill()
        assert None not in codes, f"still running: {codes}\n{self.output}"
        return codes

    def succeed(self, timeout=240):
        codes = self.wait(timeout)
        assert not any(codes), f"exit codes {codes}\n{self.output}"
        return self

    def kill(self):
        for process in self.processes:
            process.kill()
        for process in self.processes:
            process.join()

    @property
    def output(self):
        return "\n".join(path.read_text(errors="replace") for path in sorted(self.logs.glob("rank*.log")))

    @property
    def held(self):
        return read_held(self.logs)


def read_held(logs):
    return [json.loads(path.read_text()) for path in sorted(logs.glob("held*.json"))]


def accelerate_launch(launcher, argv, logs):
    """Start the real `accelerate launch`, on the CPU."""
    env = os.environ | _CPU | {"LAUNCH_LOGS": str(logs)}
    command = [sys.executable, "-m", "accelerate.commands.launch", *map(str, [*launcher, *argv])]
    return subprocess.Popen(command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
