"""A step's exported weights: the `lora`, `model` and `extras` folders that other programs read."""

import shutil
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from reeltune.common import files
from reeltune.common.distributed.world import World
from reeltune.common.run import checkpoints, checksums
from reeltune.common.run.config import TrainConfig
from reeltune.common.run.role import Role
from reeltune.common.weights import export, lora_files, tensor_files

FOLDERS = ("lora", "model", "extras")
BEST, BEST_FILE = "best", "best.json"
"""The folder of the weights with the lowest held-out loss, and the file in it that has their step and that loss."""
DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}

Readers = dict[str, Callable[[], Tensor]]


class Exporter:
    """Assembles the shards that a save wrote. All ranks call it, and share the files of a whole model among them."""

    def __init__(self, cfg: TrainConfig, world: World) -> None:
        self._cfg, self._world = cfg, world

    def write(
        self,
        folder: Path,
        saved: checkpoints.ShardReader,
        roles: Sequence[Role],
        metadata: Mapping[str, Any],
        *,
        single_file: bool = False,
        earlier: Path | None = None,
    ) -> None:
        """Write the roles' exports into `folder`, each with its checksums, and close `saved`.

        With `single_file`, a whole model is also written as one file for ComfyUI. Its encoders are linked from the
        step folder `earlier`, so that a run stores them once even where it cannot link to the base model's.
        """
        world, phase = self._world, f"exporting step {metadata['step']}"
        roles = [role for role in roles if role.export]
        with world.no_timeout(phase):
            known = world.on_first_rank(phase, partial(_link_untrained, earlier, folder, roles))
        for role in roles:
            for my_turn in (world.rank == 0, world.rank > 0 and is_whole_model(role)):
                with world.sync_errors(phase), world.no_timeout(phase):
                    if my_turn:
                        self._write_role(folder, saved, role, metadata, single_file)
        saved.close()
        if self._cfg.named_exports:
            world.on_first_rank(phase, partial(self._add_named, folder / "lora", metadata["step"]))
        for name in folders_of(roles):
            checksums.write_list(folder / name, known if name == "model" else {}, world, phase)

    def first_mismatch(self, folder: Path, roles: Iterable[Role]) -> str | None:
        """What is wrong with the exports that `write` put in `folder`, if anything."""
        phase = "checking the exported weights"
        for name in folders_of(roles):
            if (listed := self._world.on_first_rank(phase, partial(checksums.read_list, folder / name))) is None:
                return f"{folder / name / checksums.LIST_FILE} is missing or damaged"
            if found := checksums.first_mismatch(folder / name, listed, self._world, phase):
                return found
        return None

    def _write_role(
        self, folder: Path, saved: checkpoints.ShardReader, role: Role, metadata: Mapping[str, Any], single_file: bool
    ) -> None:
        assert role.export
        kind = checkpoints.exported_kind(role)
        trained: Readers = {
            name: partial(saved.whole, f"{role.name}/{name}/{kind}", shape) for name, shape in role.plan.shapes.items()
        }
        if (model := role.export.meta_model) is None:
            return _write_module(folder / "extras" / f"{role.name}.safetensors", role, trained, metadata)
        # An exported adapter that did not train, such as a style under a student, still has its initial values.
        adapters = role.export.adapters
        untrained = {name: read for name, read in model.initial_values.items() if set(adapters) & set(name.split("."))}
        export.write(
            model,
            tensor_files.Lazy(untrained | trained),
            folder,
            adapter=adapters,
            metadata=metadata,
            dtype=DTYPES[self._cfg.export_dtype],
            single_file=single_file,
            part=(self._world.rank, self._world.size),
        )

    def _add_named(self, folder: Path, step: int) -> None:
        for path in list(folder.rglob(lora_files.COMFYUI_FILE)):
            words = Path(self._cfg.output).resolve().name, *path.parent.relative_to(folder).parts, f"{step:06}"
            files.link_or_copy(path, path.with_name(f"{'-'.join(words)}.safetensors"))


def is_whole_model(role: Role) -> bool:
    """Whether a role exports all weights of a transformer."""
    return bool(role.export and role.export.meta_model is not None and not role.export.adapters)


def folders_of(roles: Iterable[Role]) -> list[str]:
    """Those of `FOLDERS` that the roles export to."""
    names = set()
    for role in roles:
        if role.export:
            names.add("extras" if role.export.meta_model is None else "model" if is_whole_model(role) else "lora")
    return sorted(names)


def copy(source: Path, target: Path, names: Iterable[str] = FOLDERS) -> None:
    """Replace the exports in `target` by those in `source`, as hard links or copies, which outlast the originals."""
    for name in names:
        if (source / name).is_dir():
            with files.atomic(target / name) as draft:
                shutil.copytree(source / name, draft, copy_function=files.link_or_copy)


def _link_untrained(earlier: Path | None, folder: Path, roles: Sequence[Role]) -> checksums.Checksums:
    """Link the parts of an earlier whole model that no role changes. Returns their checksums."""
    if earlier is None:
        return {}
    trained = {role.export.meta_model.component for role in roles if role.export and role.export.meta_model}
    listed = checksums.read_list(earlier / "model") or {}
    same = {
        name: checksum
        for name, checksum in listed.items()
        if name.partition("/")[0] not in trained and not name.startswith("comfyui")
    }
    if not all((earlier / "model" / name).is_file() for name in same):
        return {}
    for name in same:
        (folder / "model" / name).parent.mkdir(parents=True, exist_ok=True)
        files.link_or_copy(earlier / "model" / name, folder / "model" / name)
    return same


def _write_module(path: Path, role: Role, trained: Readers, metadata: Mapping[str, Any]) -> None:
    """Write a plain module's state dict. A tied weight has several keys in it, but one name in `trained`."""
    readers = {id(role.backend.parameters[name]): read for name, read in trained.items()}
    tensors = {
        key: readers[id(value)]() if id(value) in readers else value.detach().cpu()
        for key, value in role.model.state_dict(keep_vars=True).items()
        if isinstance(value, Tensor)
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    tensor_files.save(path, tensors, metadata)
