"""Finding a pipeline's files, in a folder or on the Hub. Configs come first, and weights only when they are needed."""

import hashlib
import json
import re
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HfHubHTTPError

from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec

HINTS_FILE, HINTS_VERSION = "reeltune.json", 1
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*")


def locate(name: str, flag: str = "--model") -> tuple[Path, str | None]:
    """The pipeline folder that `name` means, and its Hub id if it is one. Of a Hub model, only configs are fetched."""
    path, hub_id = Path(name).expanduser(), None
    if not path.exists():
        if not _HUB_ID.fullmatch(name) or path.parent.is_dir():
            raise UserError(f"{flag} {name}: no such folder. Give a diffusers pipeline folder or a Hub id.")
        try:
            path, hub_id = (
                Path(snapshot_download(name, allow_patterns=["*config.json", "model_index.json", HINTS_FILE])),
                name,
            )
        except (OSError, HfHubHTTPError) as error:
            raise UserError(
                f"{flag} {name}: no such folder, and the Hub did not supply it ({str(error).splitlines()[0]}). "
                "Check the spelling, and run `hf auth login` for a gated model."
            ) from error
    if not (path / "model_index.json").is_file():
        raise UserError(
            f"{flag} {name} is not a diffusers pipeline folder: it has no model_index.json. Use the model's diffusers "
            "version, or download its transformer (the folder with high_noise_model/ for Fun-Control) and pass that "
            "as --model, with a diffusers pipeline as --base-model."
        )
    return path.resolve(), hub_id


def fetch(spec: Spec, component: str) -> Path:
    """The folder of one part of the pipeline, such as `vae`, downloaded first if the model is on the Hub."""
    if spec.hub_id:
        try:
            snapshot_download(spec.hub_id, revision=spec.folder.name, allow_patterns=[f"{component}/*"])
        except (OSError, HfHubHTTPError) as error:
            raise UserError(
                f"Downloading {component} of {spec.hub_id} failed: {error}. Run again to resume."
            ) from error
    if not (spec.folder / component).is_dir():
        raise UserError(f"{spec.folder} has no {component} folder. Copy or download the whole pipeline.")
    return spec.folder / component


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError) as error:
        raise UserError(f"Cannot read {path}: {error}. Copy or download the model again.") from error
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold a JSON object. Copy or download the model again.")
    return content


def read_hints(folder: Path) -> dict[str, Any]:
    """A pipeline's optional `reeltune.json`: its own sizes, sampling settings and flag `defaults`."""
    path = folder / HINTS_FILE
    hints = read_json(path) if path.is_file() else {}
    if hints.pop("version", HINTS_VERSION) != HINTS_VERSION:
        raise UserError(f"{path} comes from a newer reeltune. Upgrade reeltune to use this model.")
    known = {"fps", "height", "width", "frames", "shift", "sample_steps", "guidance", "defaults"}
    if unknown := sorted(hints.keys() - known):
        raise UserError(f"{path} has unknown keys {unknown}. It takes {sorted(known)}.")
    return hints


def fingerprint(*paths: Path) -> str:
    """Names files by their content, wherever they lie. Of a large file, 256 evenly spaced pieces stand for it."""
    digest, piece, pieces = hashlib.blake2b(digest_size=16), 2**14, 256
    for path in paths:
        for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
            if file.is_file():
                size = file.stat().st_size
                digest.update(size.to_bytes(8, "little"))
                with file.open("rb") as stream:
                    for offset in range(0, size, max(piece, size // pieces)):
                        stream.seek(offset)
                        digest.update(stream.read(piece))
    return digest.hexdigest()


def component_identity(spec: Spec, *components: str) -> str:
    """Changes when these parts of the pipeline do. It needs no download."""
    if spec.hub_id:
        return f"{spec.hub_id}@{spec.folder.name}/{'+'.join(components)}"
    return fingerprint(*(fetch(spec, component) for component in components))


def load_whole(cls: Any, spec: Spec, component: str, dtype: torch.dtype, tolerate: tuple[str, ...] = ()) -> Any:
    """A frozen diffusers or transformers model. Both libraries only warn of a missing weight; here it is an error."""
    folder = fetch(spec, component)
    try:
        model, report = cls.from_pretrained(folder, output_loading_info=True, dtype=dtype)
    except OSError as error:
        raise UserError(f"Cannot load {folder}: {error}") from error
    if missing := sorted(set(report["missing_keys"]) - set(tolerate)):
        raise UserError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}. Copy or download it again.")
    return model.eval().requires_grad_(False)
