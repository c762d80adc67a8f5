"""Reading a run folder from outside: its settings, and its newest exported weights."""

import zlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import yaml
from torch import nn

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.run import checkpoints, checksums, config_file, exports
from reeltune.common.run.folder import best_step, read_json, weights_fingerprint
from reeltune.common.weights import hub, lora_files, tensor_files

Module = TypeVar("Module", bound=nn.Module)

_HOW_TO_RESTORE = "The run's training command, given again, restores it from the newest checkpoint."


@dataclass(frozen=True)
class Finished:
    """A run that has saved at least once, as `read_run` returns it."""

    folder: Path
    """The run, or the step of it that was asked for."""
    settings: dict[str, Any]
    """The flags in config.yaml."""
    info: dict[str, Any]
    """The contents of run.json."""

    @property
    def root(self) -> Path:
        """The run folder itself."""
        return _root(self.folder)

    @property
    def family(self) -> str | None:
        """The base model's `Spec.family`, if it is known. Earlier releases recorded only the recipe."""
        return self.info.get("family") or {"hunyuan_lora": "hunyuan"}.get(self.info.get("recipe", ""))

    @property
    def has_weights(self) -> bool:
        """Whether a transformer was exported. A run may train plain modules alone."""
        return self._weights.is_dir()

    @cached_property
    def weights(self) -> Path:
        """The `lora` folder or, after --full, the `model` folder, once its files have matched their checksums."""
        if not self.has_weights:
            raise UserError(f"{self.folder} has no {self._weights.name} folder. Pass a run that trained a transformer.")
        _verify(self._weights)
        return self._weights

    @property
    def extras(self) -> dict[str, Path]:
        """The exported file of each plain module, by its name in `Run.train`."""
        return {path.stem: path for path in sorted(self.folder.glob("extras/*.safetensors"))}

    def load_extra(self, name: str, module: Module) -> Module:
        """Load the plain module that was trained as `name` into `module`, and put that in eval mode."""
        if (path := self.extras.get(name)) is None:
            raise UserError(f"{self.folder} has no extras/{name}.safetensors. Pass a run that trained {name}.")
        _verify(path.parent)
        stored = tensor_files.open_file(path)[0]
        try:
            module.load_state_dict({key: tensor.load() for key, tensor in stored.items()})
        except RuntimeError as error:
            raise UserError(f"{path} does not fit the module. Build it as the recipe did. {error}") from None
        return module.eval()

    def steps_with_weights(self) -> dict[int, Path]:
        """The folder of each step of the run whose weights are still there, in order."""
        return steps_with_weights(self.root)

    def check_model(self, spec: Spec, chosen: bool = False) -> None:
        """Refuse a base model other than the one that the LoRA was trained on; if the user has `chosen` it, warn."""
        if self.settings["full"] and self.has_weights:
            return
        trained_on, difference = self.info.get("identity", {}).get("--model", spec.identity), None
        if trained_on != spec.identity:
            difference = f"{spec.name} is not the model that {self.root / 'run.json'} says this run was trained on"
            way_out = "Put that model back, or name the one to use with --model."
        for then in self.info.get("hub", {}).values():
            if not difference and then.get("id") == spec.hub_id and then.get("commit") != spec.folder.name:
                component = then["component"]
                if spec.is_on_hub(component) and weights_fingerprint(hub.fetch(spec, component)) != then["weights"]:
                    difference = f"The weights of {spec.hub_id} have changed on the Hub since {self.root} was trained"
                    way_out = f"Pass --model {spec.hub_id}@{then['commit']} for the old ones."
        if difference and not chosen:
            raise UserError(f"{difference}. {way_out}")
        if difference:
            console.warn(f"{difference}.")

    @property
    def _weights(self) -> Path:
        return self.folder / ("model" if self.settings["full"] else "lora")


def read_run(folder: Path, flag: str = "--run") -> Finished:
    """Open a run, its `best`, or a step under its `checkpoints` or `exports`. Errors name the option `flag`."""
    folder = folder.expanduser().resolve()
    root = _root(folder)
    try:
        text = (root / "config.yaml").read_bytes()
        settings = config_file.relocated(yaml.safe_load(text), root)
        weights = "model" if settings["full"] else "lora"
        settings["model"], settings["base_model"]
    except (OSError, yaml.YAMLError, KeyError, TypeError, ValueError, AttributeError):
        way_out = f" Pass {folder.parent}." if folder == root and (folder.parent / "config.yaml").is_file() else ""
        raise UserError(f"{flag} {folder} is not a run folder: it has no readable config.yaml.{way_out}") from None
    if not folder.is_dir():
        remain = [path.relative_to(root).as_posix() for path in steps_with_weights(root).values()]
        raise UserError(
            f"{flag} {folder} does not exist. Of {root}, these have weights: {', '.join(remain) or 'none yet'}. "
            "In training, --keep-checkpoints and --export-every keep more."
        )
    run = Finished(folder, settings, read_json(root / "run.json"))
    if not run.info and (root / "run.json").exists():
        raise UserError(f"{root / 'run.json'} is damaged. {_HOW_TO_RESTORE}")
    if not run.info:
        console.warn(f"{root / 'run.json'} is missing, so the run's base model cannot be checked")
    elif run.info.get("config_crc32", zlib.crc32(text)) != zlib.crc32(text):
        console.warn(f"{root / 'config.yaml'} has changed since the run wrote it and {root / 'run.json'}")
    if not (run.has_weights or run.extras):
        raise UserError(f"{flag} {folder} has no {weights} folder yet. Let it reach its first save.")
    return run


def steps_with_weights(root: Path) -> dict[int, Path]:
    """The folder of each step of a run whose weights are still there, in order. One that is never deleted wins."""
    best = best_step(root)
    folders = {best: root / exports.BEST} if isinstance(best, int) else {}
    for name in ("checkpoints", "exports"):
        folders |= {int(path.name[5:]): path for path in checkpoints.listed(root, name)}
    return {
        step: path for step, path in sorted(folders.items()) if any((path / name).is_dir() for name in exports.FOLDERS)
    }


def _root(folder: Path) -> Path:
    if folder.parent.name in ("checkpoints", "exports") and not (folder / "config.yaml").exists():
        return folder.parent.parent
    return folder.parent if folder.name == exports.BEST and not (folder / "config.yaml").exists() else folder


def _verify(folder: Path) -> None:
    """Refuse exports that have changed. The files for ComfyUI are not read here, and people move them away."""
    listed, list_file = checksums.read_list(folder), folder / checksums.LIST_FILE
    if listed is None and list_file.exists():
        raise UserError(f"{list_file} is damaged. {_HOW_TO_RESTORE}")
    for name, checksum in (listed or {}).items():
        is_read = name.endswith(lora_files.DIFFUSERS_FILE) if folder.name == "lora" else not name.startswith("comfyui")
        if is_read and console.is_first_process() and (problem := checksums.mismatch(folder / name, checksum)):
            raise UserError(f"{problem}. {_HOW_TO_RESTORE} If you changed it yourself, delete {list_file} instead.")
