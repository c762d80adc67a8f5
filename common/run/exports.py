"""From the pieces that the ranks saved to the `lora` or `model` folder that other programs read."""

import os
import shutil
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from reeltune.common import files
from reeltune.common.distributed.world import World
from reeltune.common.run import tensors
from reeltune.common.run.role import Role
from reeltune.common.weights import export, tensor_files

FOLDERS = ("lora", "model")


def kind(role: Role) -> str | None:
    """Which of a role's tensors are exported."""
    return ("ema" if role.ema_decay else "weight") if role.export else None


def write(
    folder: Path, saved: tensors.Reader, roles: Sequence[Role], world: World, metadata: Mapping[str, Any]
) -> None:
    for role in roles:
        if role.export is None:
            continue
        blank, adapters = role.export.blank, role.export.adapters
        # An exported adapter that did not train, such as a style under a student, still has its first values.
        readers = {name: first for name, first in blank.fresh.items() if set(adapters) & set(name.split("."))}
        for name, shape in role.shapes.items():
            readers[name] = partial(saved.whole, f"{role.name}/{name}/{kind(role)}", shape)
        with world.no_timeout(f"exporting {role.name}"):
            export.write(blank, tensor_files.Lazy(readers), folder, adapter=adapters, metadata=metadata)
    for path in (path for name in FOLDERS for path in (folder / name).rglob("*") if path.is_file()):
        with path.open("rb") as file, world.no_timeout("writing the export to disk"):
            os.fsync(file.fileno())  # or a power cut could leave a whole checkpoint with an empty export


def publish(source: Path, run_folder: Path) -> None:
    """Show a step's export at the top of the run folder."""
    lasting = partial(export.share, links=(os.link,))  # a symbolic link would break when the checkpoint is pruned
    for name in FOLDERS:
        if (source / name).is_dir():
            with files.atomic(run_folder / name) as draft:
                shutil.copytree(source / name, draft, symlinks=True, copy_function=lasting)
