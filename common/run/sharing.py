"""A run's model card, README.md, and uploading it with the weights and samples to the Hugging Face Hub."""

import html
import re
import shlex
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import jinja2
import yaml
from huggingface_hub import CommitOperationAdd, HfApi
from huggingface_hub.errors import HFValidationError

from reeltune.common import console, files
from reeltune.common.errors import UserError
from reeltune.common.models.spec import Spec
from reeltune.common.run import checkpoints, exports, finished
from reeltune.common.run.config import TrainConfig
from reeltune.common.weights import lora_files

CARD = "README.md"

_MARK = "<!-- reeltune rewrites this card at each save. Delete this line to keep your own edits. -->"
_MAX_SAMPLES = 8
_TEMPLATE = Path(__file__).with_name("model_card.md.jinja")


def write_card(folder: Path, cfg: TrainConfig, spec: Spec, metadata: Mapping[str, Any]) -> None:
    """Describe the exported weights, unless there are none yet or the user has taken the card over."""
    path, step = folder / CARD, max(finished.steps_with_weights(folder), default=0)
    if not step or (path.exists() and _MARK.encode() not in path.read_bytes()):
        return
    samples, triggers = _samples(folder), list(cfg.triggers())
    prompt = next(iter(samples.values()), " ".join(triggers[:1]) or "your prompt")
    loras = sorted(
        file.parent.relative_to(folder).as_posix() for file in folder.glob(f"lora/**/{lora_files.DIFFUSERS_FILE}")
    )
    base = spec.name if loras else "model"
    image = ["--image", "first.png"] * spec.needs_image + ["--last-image", "last.png"] * spec.needs_last_image
    image += ["--control-video", "control.mp4"] * getattr(spec, "control", False)

    own_code = spec.source is not None or (folder / "extras").is_dir()
    command = ["--model", base, *(["--lora", "lora"] if loras else [])]
    if loras and cfg.base_model:
        command += ["--base-model", spec.hub_id or spec.folder.name]
        command += ["--low-noise-model", cfg.low_noise_model.name] if cfg.low_noise_model else []
    sizes = [f"--{name}={getattr(cfg, name) or getattr(spec, name)}" for name in ("frames", "height", "width")]
    command = ["--run", "RUN"] if own_code else [*command, *sizes]
    special = own_code or cfg.base_model or any(metadata.get(key) for key in ("timesteps", "causal", "sparsity"))

    header: dict[str, Any] = {"pipeline_tag": "image-to-video" if spec.needs_image else "text-to-video"}
    header["tags"] = ["reeltune", *(["lora"] if loras else [])]
    header |= {"base_model": spec.hub_id.partition("@")[0]} if spec.hub_id else {}
    header |= {"instance_prompt": triggers[0]} if triggers else {}
    header |= {"widget": [{"text": text, "output": {"url": url}} for url, text in samples.items()]} if samples else {}

    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters |= {"text": _as_text, "python": repr}
    card = environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        header=yaml.safe_dump(header, sort_keys=False, width=10**6),
        mark=_MARK,
        name=folder.resolve().name,
        cfg=cfg,
        spec=spec,
        step=step,
        triggers=triggers,
        samples=samples,
        prompt=prompt,
        base=base,
        loras=loras,
        own_code=own_code,
        stock=not special and "--control-video" not in image,
        command=shlex.join(["python", "recipes/generate.py", *command, *image, f"--prompt={prompt}"]),
    )
    with files.atomic(path) as draft:
        draft.write_text(card + "\n", encoding="utf-8", errors="replace")


def _samples(folder: Path) -> dict[str, str]:
    """The captions of the newest sample videos, by their paths in the run folder."""
    newest = checkpoints.listed(folder, "samples")[-1:]
    captions = [
        path for step in newest for path in sorted(step.glob("[0-9]*.txt")) if path.with_suffix(".mp4").exists()
    ]
    return {
        path.with_suffix(".mp4").relative_to(folder).as_posix(): " ".join(path.read_text("utf-8", "replace").split())
        for path in captions[:_MAX_SAMPLES]
    }


def _as_text(text: str) -> str:
    """The user's words, such that neither Markdown nor HTML finds markup in them."""
    return re.sub(r"[\\`*_\[\]!|~$:@]", lambda match: f"&#{ord(match[0])};", html.escape(" ".join(text.split())))


def open_repository(cfg: TrainConfig) -> str:
    """Create the repository that --push-to-hub names, so that a bad token shows before training. Returns its id."""
    assert cfg.push_to_hub
    with _explained(cfg, "Log in with `hf auth login` and a token that may write, or leave the flag out."):
        repository = HfApi().create_repo(cfg.push_to_hub, private=not cfg.hub_public, exist_ok=True).repo_id
        HfApi().auth_check(repository, write=True)
        private = HfApi().model_info(repository).private
    if not (private or cfg.hub_public):
        raise UserError(
            f"--push-to-hub {repository} exists and is public. Pass --hub-public, or name a new repository."
        )
    console.say(f"The result will be uploaded to the {'private' if private else 'public'} repository {repository}.")
    return repository


def push(folder: Path, cfg: TrainConfig, repository: str) -> None:
    """Upload the card, the exported weights and the card's samples. Settings, checkpoints and data stay here."""
    weights = [path for name in exports.FOLDERS for path in sorted((folder / name).rglob("[!.]*")) if path.is_file()]
    if not weights:
        raise UserError(f"--push-to-hub: {folder} has no weights to upload. Train for at least one step.")
    names = [CARD, *(path.relative_to(folder).as_posix() for path in weights), *_samples(folder)]
    with _explained(cfg, "The run is complete and saved; the same command tries the upload again."):
        additions = [CommitOperationAdd(name, folder / name) for name in names]
        HfApi().create_commit(repository, additions, commit_message=f"Add the weights of step {cfg.steps}")
    console.say(f"Uploaded {len(names)} files to {HfApi().endpoint}/{repository}")


@contextmanager
def _explained(cfg: TrainConfig, way_out: str) -> Iterator[None]:
    try:
        yield
    except HFValidationError as error:
        raise UserError(f"--push-to-hub {cfg.push_to_hub} is no repository name. {error}") from None
    except Exception as error:  # the Hub's client, its HTTP library and its storage backend share no base class
        raise UserError(f"--push-to-hub {cfg.push_to_hub} failed: {str(error).strip()} {way_out}") from None
