"""Checkpoints that do not depend on the layout: each rank writes its shards, and any rank can read any range.

checkpoints/step-000250/checkpoint.json      the step; each role's updates, shapes and optimizer; each file's checksum
checkpoints/step-000250/state/rank*          weights, EMA and elementwise optimizer state, as role/parameter/kind@start
checkpoints/step-000250/state/roles.pt       other optimizer state, and plain modules' buffers and frozen weights
checkpoints/step-000250/state/kept-*         each rank's objects from `Run.keep`

Format 1 has no roles.pt, and its optimizer is always AdamW.
"""

import functools
import io
import json
import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from safetensors import safe_open
from torch import Tensor

from reeltune.common import console
from reeltune.common.distributed.backend import ParameterShard
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.run.attention_backward import Choice
from reeltune.common.run.checksums import Checksums, first_mismatch, write_verified
from reeltune.common.run.optimizers import OptimizerPlan, moved
from reeltune.common.run.role import Role, TrainingState, state_kind

FORMAT = 2
_MANIFEST = "checkpoint.json"
_REQUIRED = {"step", "identity", "settings", "data", "roles", "files"}
_TRUSTED = ("step", "roles", "files", "metadata", "metrics")
_ROLES_FILE = "roles.pt"
_FORMAT_1_OPTIMIZER = {"name": "AdamW", "state": ["exp_avg", "exp_avg_sq", "step"]}
_FILE_BYTES = 2**28  # bounds the host memory of a save, and the time between its heartbeats
_OPEN_FILES = 2  # for each rank that wrote: a parameter's two moments may lie in different files


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint folder whose files match their checksums."""

    path: Path
    manifest: dict[str, Any]

    @property
    def step(self) -> int:
        """The last step that the checkpoint includes."""
        return self.manifest["step"]

    def check_role(self, name: str, plan: OptimizerPlan) -> None:
        """Refuse a role whose weights or optimizer are not those that were saved under its name."""
        if (saved := self.manifest["roles"].get(name)) is None:
            raise self._mismatch(f"trained {', '.join(self.manifest['roles'])}, not {name}")
        shapes = {parameter: tuple(shape) for parameter, shape in saved["shapes"].items()}
        if odd := sorted(set(shapes.items()) ^ set(plan.shapes.items())):
            raise self._mismatch(f"trained other weights than this run's {name}, such as {odd[0][0]}")
        optimizer = saved.get("optimizer", _FORMAT_1_OPTIMIZER)
        if optimizer["name"] != plan.name:
            raise self._mismatch(f"trained {name} with the optimizer {optimizer['name']}, not {plan.name}")
        if optimizer["state"] != plan.state_keys:
            raise self._mismatch(f"has the {plan.name} state {optimizer['state']} for {name}, not {plan.state_keys}")
        if optimizer.get("groups", len(plan.groups)) != len(plan.groups):
            raise self._mismatch(f"trained {name} in {optimizer['groups']} parameter groups, not {len(plan.groups)}")

    def reader(self, world: World) -> "ShardReader":
        """A reader of its tensors. A collective."""
        return ShardReader(self.path / "state", self.manifest["files"], world)

    def restore(self, training: TrainingState, world: World) -> None:
        """Load the state of all roles, each of which has passed `check_role`."""
        saved, names = self.manifest["roles"], [role.name for role in training.roles]
        if saved.keys() != set(names):
            raise self._mismatch(f"trained {', '.join(saved)}, not {', '.join(names)}")
        if _ROLES_FILE not in self.manifest["files"]:
            rest = {name: _format_1_state(role) for name, role in saved.items()}
        else:
            rest = torch.load(self.path / "state" / _ROLES_FILE, weights_only=True)
        reader = self.reader(world)
        for role in training.roles:
            _restore_role(role, reader, rest[role.name], world)
            role.updates = saved[role.name]["updates"]
            role.attention_backward.choice = Choice(**saved[role.name].get("attention_backward", {}))
        reader.close()
        for role in training.module_roles:
            untrained = rest[role.name]["untrained"]
            if _signature(untrained) != _signature(_untrained(role)):
                raise self._mismatch(f"has other buffers or frozen weights than this run's {role.name}")
            role.model.load_state_dict(untrained, strict=False)

    def restore_kept(self, training: TrainingState, world: World) -> None:
        """Load this rank's objects from `Run.keep`. One that sets `layout_free` gets all ranks' tensors."""
        for name, stateful in training.kept.items():
            own: dict[str, Tensor] = {}
            stem = f"kept-{name}-rank" if getattr(stateful, "layout_free", False) else f"{_kept_stem(name, world)}-"
            for file in self.manifest["files"]:
                if file.startswith(stem):
                    own |= moved(safetensors.torch.load_file(self.path / "state" / file), torch.device("cpu"))
            stateful.restore(own or None)

    def _mismatch(self, difference: str) -> UserError:
        return UserError(f"{self.path} {difference}. Pick another --output for another run.")


class ShardReader:
    """Reads ranges of flat tensors whose shards were written under the keys `name@start`."""

    def __init__(self, folder: Path, files: Iterable[str], world: World | None = None) -> None:
        """With a `world` it is a collective, in which the ranks share the reading of the files' headers."""
        names, world = [name for name in files if name.startswith("rank")], world or World.single("cpu")
        # Each rank wrote its files in the order of the parameters, so with a few of each open, none is opened again.
        writers = {name.partition("-")[0] for name in names}
        self._file = functools.lru_cache(_OPEN_FILES * len(writers))(lambda name: safe_open(folder / name, "pt"))
        mine = {name: _lengths(self._file(name)) for name in names[world.rank :: world.size]}
        self._shards: dict[str, list[tuple[int, int, str, str]]] = {}
        for file, lengths in _gathered(mine, world, "indexing the checkpoint").items():
            for key, length in lengths.items():
                name, _, start = key.rpartition("@")
                self._shards.setdefault(name, []).append((int(start), int(start) + length, file, key))

    def __contains__(self, name: str) -> bool:
        return name in self._shards

    def read_into(self, out: Tensor, name: str, start: int = 0) -> Tensor:
        """Fill the flat `out` with the values of `name` from `start` on."""
        filled = 0
        for first, last, file, key in self._shards.get(name, ()):
            low, high = max(first, start), min(last, start + len(out))
            if low < high:
                out[low - start : high - start].copy_(self._file(file).get_slice(key)[low - first : high - first])
                filled += high - low
        if filled != len(out):
            raise KeyError(f"the files hold {filled} of the {len(out)} values of {name} from {start} on")
        return out

    def whole(self, name: str, shape: tuple[int, ...]) -> Tensor:
        """All of `name`, in fp32."""
        return self.read_into(torch.empty(math.prod(shape)), name).view(shape)

    def close(self) -> None:
        """Let go of the files: Windows cannot rename a folder that has open ones."""
        self._file.cache_clear()


def step_name(step: int) -> str:
    """The name of a step's folder under checkpoints/, exports/ and samples/."""
    return f"step-{step:06}"


def listed(folder: Path, name: str = "checkpoints") -> list[Path]:
    """The step folders under a run's folder `name`, oldest first."""
    paths = [path for path in (folder / name).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(paths, key=lambda path: int(path.name[5:]))


def newest(folder: Path, world: World) -> tuple[Checkpoint | None, list[Path]]:
    """The newest intact checkpoint, and the damaged ones after it. The ranks share the work of checksumming."""
    phase = "checking the checkpoints"
    damaged: list[Path] = []
    for path in reversed(world.on_first_rank(phase, lambda: listed(folder))):
        try:
            manifest = json.loads((path / _MANIFEST).read_bytes())
            if manifest["format"] > FORMAT:
                raise UserError(f"{path / _MANIFEST} was written by a newer reeltune. Upgrade to resume it.")
            if _REQUIRED - manifest.keys() or manifest.get("crc32", _crc32(manifest)) != _crc32(manifest):
                raise ValueError
        except (FileNotFoundError, ValueError, KeyError, TypeError):
            manifest = None
        problem: str | None = f"{path / _MANIFEST} is missing or damaged"
        if all(world.gather_objects(manifest is not None, phase)):
            problem = first_mismatch(path / "state", manifest["files"], world, phase)
        if not problem:
            return Checkpoint(path, manifest), damaged
        console.warn(f"{path} cannot be resumed ({problem}); looking for an older checkpoint")
        damaged.append(path)
    if damaged:
        raise UserError(f"No checkpoint in {folder} is intact. Restore one, or start again with another --output.")
    return None, []


def save(folder: Path, step: int, training: TrainingState, notes: Mapping[str, Any], world: World) -> ShardReader:
    """Write a checkpoint into `folder`, with `notes` in its manifest. Returns a reader of its tensors."""
    phase = f"saving step {step}"
    with world.sync_errors(phase):
        mine = write_tensors(folder / "state", f"rank{world.rank:04}", _owned_shards(training.roles), world, phase)
        for name, stateful in training.kept.items():
            mine |= write_tensors(folder / "state", _kept_stem(name, world), stateful.state().items(), world, phase)
    checksums = _gathered(mine, world, phase)
    rest = {role.name: {"optimizer": _gather_optimizer(role, world, phase)} for role in training.roles}

    def write_manifest() -> None:
        for role in training.module_roles:
            rest[role.name]["untrained"] = moved(_untrained(role), torch.device("cpu"))
        torch.save(rest, file := io.BytesIO())
        checksums[_ROLES_FILE] = write_verified(folder / "state" / _ROLES_FILE, file.getvalue())
        roles = {role.name: _describe(role) for role in training.roles}
        manifest = {"format": FORMAT, "step": step, **notes, "roles": roles, "files": checksums}
        write_verified(folder / _MANIFEST, json.dumps(manifest | {"crc32": _crc32(manifest)}).encode())

    world.on_first_rank(phase, write_manifest)
    return ShardReader(folder / "state", checksums, world)


def save_exported(folder: Path, roles: Sequence[Role], world: World, phase: str) -> ShardReader:
    """Write only the tensors that exports are made from. Returns a reader of them."""
    with world.sync_errors(phase):
        shards = _owned_shards(roles, exported_only=True)
        mine = write_tensors(folder / "state", f"rank{world.rank:04}", shards, world, phase)
    checksums = _gathered(mine, world, phase)
    return ShardReader(folder / "state", checksums, world)


def exported_kind(role: Role) -> str | None:
    """Which of a role's tensors are exported."""
    return ("ema" if role.ema_decay else "weight") if role.export else None


def write_tensors(
    folder: Path, stem: str, tensors: Iterable[tuple[str, Tensor]], world: World, phase: str
) -> Checksums:
    """Store named tensors in safetensors files of bounded size, whose names start with `stem`."""
    written: Checksums = {}
    for contents in _file_contents(tensors):
        name = f"{stem}-{len(written):04}.safetensors"
        written[name] = write_verified(folder / name, safetensors.torch.save(contents))
        world.heartbeat(phase)
    return written


def _lengths(file: Any) -> dict[str, int]:
    return {key: file.get_slice(key).get_shape()[0] for key in file.keys()}  # noqa: SIM118 (not a dict)


def _crc32(manifest: Mapping[str, Any]) -> int:
    """Of the entries that a resume takes on trust. The rest it compares with the run's own, and names what differs."""
    return zlib.crc32(json.dumps([manifest.get(key) for key in _TRUSTED]).encode())


def _restore_role(role: Role, reader: ShardReader, rest: Mapping[str, Any], world: World) -> None:
    def read(kind: str, shard: ParameterShard, out: Tensor) -> None:
        reader.read_into(out, f"{role.name}/{shard.name}/{kind}", shard.start)
        world.heartbeat("reading the checkpoint")

    has_ema = f"{role.name}/{next(iter(role.plan.shapes))}/ema" in reader
    if role.ema_decay and not has_ema:
        console.say(f"The checkpoint has no moving average of {role.name}; it starts from the live weights.")
    for kind, shard, values in role.weights_and_ema():
        read(kind if has_ema else "weight", shard, values)
    role.optimizer_state.load(rest["optimizer"], lambda key, shard, out: read(state_kind(key), shard, out))
    role.backend.refresh(role.weights.shards)


def _format_1_state(role: Mapping[str, Any]) -> dict[str, Any]:
    """What roles.pt would hold for AdamW."""
    dtypes = dict.fromkeys(role["shapes"], {"exp_avg": torch.float32, "exp_avg_sq": torch.float32})  # noqa: RUF024
    others = dict.fromkeys(role["shapes"], {"step": torch.tensor(float(role["updates"]))})  # noqa: RUF024
    return {"optimizer": {"dtypes": dtypes, "others": others, "shared": {}, "rates": []}}


def _describe(role: Role) -> dict[str, Any]:
    optimizer = {"name": role.plan.name, "state": role.plan.state_keys, "groups": len(role.plan.groups)}
    choice = asdict(role.attention_backward.choice)
    return {"updates": role.updates, "shapes": role.plan.shapes, "optimizer": optimizer, "attention_backward": choice}


def _gather_optimizer(role: Role, world: World, phase: str) -> dict[str, Any]:
    """The optimizer state that is not elementwise. It is complete on rank 0, which owns all of any whole weights."""
    state = role.optimizer_state.describe()
    if not role.plan.whole:
        for key in ("dtypes", "others"):
            state[key] = _gathered(state[key], world, phase)
    return state


def _gathered(mine: dict[str, Any], world: World, phase: str) -> dict[str, Any]:
    return {key: value for theirs in world.gather_objects(mine, phase) for key, value in theirs.items()}


def _untrained(role: Role) -> dict[str, Any]:
    """The entries of a plain module's state dict that its optimizer does not step."""
    trained = {id(role.backend.parameters[name]) for name in role.plan.shapes}
    return {key: value for key, value in role.model.state_dict(keep_vars=True).items() if id(value) not in trained}


def _signature(state: Mapping[str, Any]) -> dict[str, Any]:
    return {key: getattr(value, "shape", None) for key, value in state.items()}


def _owned_shards(roles: Sequence[Role], exported_only: bool = False) -> Iterator[tuple[str, Tensor]]:
    for role in roles:
        for kind, shard, values in role.state():
            if shard.flat in role.weights.owned and (kind == exported_kind(role) or not exported_only):
                name = f"{role.name}/{shard.name}/{kind}"
                if not values.isfinite().all():
                    raise UserError(f"{name} is not finite, so nothing was saved. Lower --lr, and resume.")
                yield f"{name}@{shard.start}", values


def _kept_stem(name: str, world: World) -> str:
    """The layout is part of the name, so another layout finds nothing."""
    return f"kept-{name}-rank{world.rank:04}of{world.size}-sp{world.sequence.size}"


def _file_contents(tensors: Iterable[tuple[str, Tensor]]) -> Iterator[dict[str, Tensor]]:
    contents: dict[str, Tensor] = {}
    size = 0
    for key, values in tensors:
        contents[key] = values.detach().to("cpu", copy=True).contiguous()
        size += values.nbytes
        if size >= _FILE_BYTES:
            yield contents
            contents, size = {}, 0
    if contents:
        yield contents
