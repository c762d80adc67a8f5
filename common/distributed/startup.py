"""Start-up: read accelerate's launch settings, refuse those that cannot take effect, and connect the processes."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal, Protocol

import psutil
import torch
from accelerate import Accelerator, InitProcessGroupKwargs
from accelerate.utils import parse_flag_from_env

from reeltune.common import console
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, preflight

Kind = Literal["replicated", "fsdp1", "fsdp2", "deepspeed"]

_AXES = ("DP_REPLICATE", "DP_SHARD", "TP", "CP", "SP")


class LaunchConfig(Protocol):
    """The flags that start-up reads."""

    @property
    def sp_size(self) -> int: ...

    @property
    def grad_accum(self) -> int: ...

    @property
    def precision(self) -> str: ...

    @property
    def memory_gb(self) -> float | None: ...

    @property
    def timeout(self) -> float: ...

    @property
    def dry_run(self) -> bool: ...


@dataclass(frozen=True)
class Setup:
    """The result of start-up: the connected processes, and the backend and dtype that were asked for."""

    accelerator: Accelerator
    world: World
    kind: Kind
    dtype: torch.dtype
    """What the forward pass computes in."""


def start(cfg: LaunchConfig) -> Setup:
    """Connect this process to the others that `accelerate launch` started, if there are any."""
    kind, size = _requested_kind(), int(os.environ.get("WORLD_SIZE", "1"))
    _check_request(cfg, size)
    if not cfg.dry_run:
        preflight.refuse_unusable_gpu()
    try:
        accelerator = _accelerator(kind, cfg)
        if accelerator.num_processes < size:
            raise UserError(f"{size} processes were started, but not connected. Use accelerate_configs/ddp.yaml.")
        device = accelerator.device
        if device.type == "cuda":
            device = torch.device("cuda", torch.cuda.current_device())
            preflight.check_gpu(device)
            devices.cap(device, cfg.memory_gb)
        connected = accelerator.num_processes > 1
        world = World.connect(device, cfg.sp_size, cfg.timeout) if connected else World.single(device)
    except RuntimeError as error:
        if not _is_connection_error(error):
            raise
        raise UserError(
            f"The processes could not connect: {error}\nCheck --main_process_ip and its port. On several machines, "
            "name the network interface that joins them in GLOO_SOCKET_IFNAME."
        ) from None
    return Setup(accelerator, world, kind, _compute_dtype(cfg, device))


@contextmanager
def explaining_lost_contact(world: World) -> Iterator[None]:
    """Turn a collective's connection error into a `UserError` that names the phase."""
    try:
        yield
    except RuntimeError as error:
        if world.size == 1 or not _is_connection_error(error):
            raise
        raise UserError(
            f"Rank {world.rank} lost contact with another process in '{world.watchdog.phase}'; see that one's output. "
            f"The same command resumes from the last checkpoint. ({str(error)[:200]})"
        ) from None


def _is_connection_error(error: BaseException) -> bool:
    return isinstance(error, torch.distributed.DistError) or "gloo/" in str(error)  # Gloo raises plain RuntimeErrors


def _accelerator(kind: Kind, cfg: LaunchConfig) -> Accelerator:
    """accelerate's state, with transformers' sharding hooks off: each rank loads and runs whole encoders."""
    sharded = kind != "replicated"
    unavailable = UserError(
        f"The accelerate config asks for {kind}, which cannot take effect here. FSDP and DeepSpeed need GPUs and "
        "`accelerate launch`; on a CPU use accelerate_configs/ddp.yaml."
    )
    if sharded and not torch.cuda.is_available() and "ACCELERATE_TORCH_DEVICE" not in os.environ:
        raise unavailable
    os.environ.pop("FSDP_CPU_RAM_EFFICIENT_LOADING", None)  # or all ranks but one would load zeros
    try:
        accelerator = Accelerator(
            cpu=not sharded and not torch.cuda.is_available(),
            mixed_precision="no",  # the model casts for itself, and each backend's wrapper is set up to match
            dynamo_backend="no",
            kwargs_handlers=[InitProcessGroupKwargs(backend=None, timeout=timedelta(seconds=2 * cfg.timeout + 60))],
        )
    except (ValueError, ImportError, RuntimeError, AssertionError) as error:
        if not sharded or _is_connection_error(error):
            raise
        raise UserError(f"accelerate cannot start {kind}: {error}\nFix the accelerate config.") from None
    if sharded and (accelerator.state.backend is None or accelerator.distributed_type == "MULTI_CPU"):
        raise unavailable  # accelerate would run unconnected, unwrapped copies
    if kind == "deepspeed":
        from transformers.integrations import unset_hf_deepspeed_config

        unset_hf_deepspeed_config()
    return accelerator


def _requested_kind() -> Kind:
    if parse_flag_from_env("ACCELERATE_USE_DEEPSPEED"):
        return "deepspeed"
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):
        return "fsdp2" if os.environ.get("FSDP_VERSION") == "2" else "fsdp1"
    return "replicated"


def _check_request(cfg: LaunchConfig, size: int) -> None:
    env = os.environ
    if _launcher_dropped_processes():
        raise UserError(
            "Several processes were asked for, but accelerate started one. "
            "Add `--config_file accelerate_configs/ddp.yaml` to `accelerate launch`."
        )
    if size % cfg.sp_size:
        raise UserError(
            f"--sp-size {cfg.sp_size} must divide the number of processes, which is {size}. "
            f"Use `accelerate launch --config_file accelerate_configs/fsdp2.yaml --num_processes {cfg.sp_size}`."
        )
    local, gpus = int(env.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if 0 < gpus < local and not parse_flag_from_env("ACCELERATE_USE_CPU"):
        raise UserError(f"{local} processes were started on a machine with {gpus} GPUs. Lower --num_processes.")
    if parse_flag_from_env("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError("Megatron-LM is not supported. Pick a file from accelerate_configs/.")
    if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG"):
        sizes = {axis: int(env.get(f"PARALLELISM_CONFIG_{axis}_SIZE", "1")) for axis in _AXES}
        if sizes["TP"] * sizes["CP"] * sizes["SP"] > 1:
            raise UserError("The accelerate config's tp, cp and sp sizes must be 1. To split clips, use --sp-size.")
        if sizes["DP_REPLICATE"] * sizes["DP_SHARD"] != size:
            raise UserError(
                f"The accelerate config has {sizes['DP_REPLICATE']} replicas of {sizes['DP_SHARD']} shards, but there "
                f"are {size} processes. Pass --parallelism_config_dp_replicate_size and "
                "--parallelism_config_dp_shard_size to `accelerate launch`, with that product."
            )
    if env.get("ACCELERATE_MIXED_PRECISION") in ("fp16", "fp8"):
        console.warn(f"mixed_precision {env['ACCELERATE_MIXED_PRECISION']} is not used; --precision decides")
    if env.get("ACCELERATE_DYNAMO_BACKEND", "NO") != "NO":
        console.warn("the accelerate config's dynamo backend is not used; the blocks have their own fused kernels")
    if env.get("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1") not in ("1", str(cfg.grad_accum)):
        console.warn(f"the accelerate config's gradient accumulation is not used; --grad-accum is {cfg.grad_accum}")
        env["ACCELERATE_GRADIENT_ACCUMULATION_STEPS"] = str(cfg.grad_accum)


def _launcher_dropped_processes() -> bool:
    """Asked for several processes without a backend, `accelerate launch` starts one, and adds MASTER_ADDR."""
    env = os.environ
    if "MASTER_ADDR" in env and "ACCELERATE_USE_CPU" in env and "WORLD_SIZE" not in env:
        with suppress(psutil.Error):
            return "MASTER_ADDR" not in psutil.Process(os.getppid()).environ()
    return False


def _compute_dtype(cfg: LaunchConfig, device: torch.device) -> torch.dtype:
    if cfg.precision == "fp32" or (cfg.precision == "auto" and device.type != "cuda"):
        return torch.float32
    if device.type == "cuda" and not preflight.has_bf16(device):
        raise UserError(f"{torch.cuda.get_device_name(device)} has no bf16. Pass --precision fp32.")
    return torch.bfloat16
