"""Reading a run folder from outside: its settings, and its newest exported weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import yaml
from torch import nn

from reeltune.common.errors import UserError
from reeltune.common.run.folder import read_json
from reeltune.common.weights import tensor_files

Module = TypeVar("Module", bound=nn.Module)


@dataclass(frozen=True)
class Finished:
    """A run that has saved at least once, as `read_run` returns it."""

    folder: Path
    """The run, or the step of it that was asked for."""
    settings: dict[str, Any]
    """The flags in config.yaml."""
    about: dict[str, Any]
    """The contents of run.json."""

    @property
    def has_weights(self) -> bool:
        """Whether a transformer was exported. A run may train plain modules alone."""
        return self._weights.is_dir()

    @property
    def weights(self) -> Path:
        """The `lora` folder or, after --full, the `model` folder."""
        if not self.has_weights:
            raise UserError(f"{self.folder} has no {self._weights.name} folder. Pass a run that trained a transformer.")
        return self._weights

    @property
    def extras(self) -> dict[str, Path]:
        """The exported file of each plain module, by its name in `Run.train`."""
        return {path.stem: path for path in sorted(self.folder.glob("extras/*.safetensors"))}

    def load_extra(self, name: str, module: Module) -> Module:
        """Load the plain module that was trained as `name` into `module`, and put that in eval mode."""
        if (path := self.extras.get(name)) is None:
            raise UserError(f"{self.folder} has no extras/{name}.safetensors. Pass a run that trained {name}.")
        stored = tensor_files.open_file(path)[0]
        try:
            module.load_state_dict({key: tensor.load() for key, tensor in stored.items()})
        except RuntimeError as error:
            raise UserError(f"{path} does not fit the module. Build it as the recipe did. {error}") from None
        return module.eval()

    @property
    def _weights(self) -> Path:
        return self.folder / ("model" if self.settings["full"] else "lora")


def read_run(folder: Path, flag: str = "--run") -> Finished:
    """Open a run, or one of the steps under its `checkpoints` or `exports`. Errors name the option `flag`."""
    folder = folder.expanduser().resolve()
    root = folder.parent.parent if folder.parent.name in ("checkpoints", "exports") else folder
    try:
        settings = yaml.safe_load((root / "config.yaml").read_text(encoding="utf-8"))
        weights = "model" if settings["full"] else "lora"
    except (OSError, yaml.YAMLError, KeyError, TypeError):
        way_out = f" Pass {folder.parent}." if (folder.parent / "config.yaml").is_file() else ""
        raise UserError(f"{flag} {folder} is not a run folder: it has no readable config.yaml.{way_out}") from None
    run = Finished(folder, settings, read_json(root / "run.json"))
    if not (run.has_weights or run.extras):
        raise UserError(f"{flag} {folder} has no {weights} folder yet. Let it reach its first save.")
    return run
