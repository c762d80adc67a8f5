"""Finding and loading a diffusers pipeline's components, from a folder or the Hugging Face Hub.

Of a Hub model, the configs are downloaded first, and each component's weights only when they are needed.
"""

import functools
import hashlib
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import huggingface_hub
import torch
from huggingface_hub import snapshot_download
from safetensors import SafetensorError

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.weights.component_files import SingleFile
from reeltune.common.weights.tensor_files import json_object

TRANSFORMERS = ("transformer", "transformer_2")
"""The component names under which diffusers pipelines keep their transformers."""
HINTS_FILE, HINTS_VERSION = "reeltune.json", 1
_AGAIN = "Copy or download it again; in a Git clone, run `git lfs pull`."


class Located(Protocol):
    """Where a pipeline is. A `Pipeline` and a model's `Spec` both say so."""

    @property
    def folder(self) -> Path: ...

    @property
    def hub_id(self) -> str | None: ...

    @property
    def single_files(self) -> Mapping[str, SingleFile]: ...


class Model(Located, Protocol):
    """The part of a `Spec` that this module reads. Its transformers may lie outside the pipeline."""

    @property
    def transformers(self) -> Mapping[str, Path]: ...

    @property
    def shift_chosen(self) -> bool: ...


class Pipeline(NamedTuple):
    """A diffusers pipeline's local folder, its Hub id if it has one, and its model_index.json."""

    folder: Path
    hub_id: str | None
    model_index: dict[str, Any]

    @property
    def single_files(self) -> Mapping[str, SingleFile]:
        """None of its components is replaced."""
        return {}

    def transformers(self, class_name: str) -> dict[str, Path]:
        """The folders of its transformers of that class, by component."""
        names = [name for name in TRANSFORMERS if class_name in (self.model_index.get(name) or ())]
        return {name: self.folder / name for name in names}


def locate(model: str, base_model: str | None, flag: str = "--model") -> Pipeline:
    """Find the pipeline that has the encoders: --base-model, or else --model. No weights are downloaded."""
    flag, name = ("--base-model", base_model) if base_model else (flag, model)
    path, hub_id = Path(name).expanduser(), None
    if not base_model and path.is_file():
        raise UserError(f"{flag} {name} is only a transformer. Name the pipeline with its encoders as --base-model.")
    if not path.exists():
        configs = ["*config.json", "model_index.json", HINTS_FILE]
        path = from_hub(name, flag, "a diffusers pipeline folder or a Hub id", allow_patterns=configs)
        hub_id = name.partition("@")[0]
    if not (path / "model_index.json").is_file():
        raise UserError(
            f"{flag} {name} is not a diffusers pipeline folder: it has no model_index.json. Use the model's diffusers "
            "version, or download its transformer (the folder with high_noise_model/ for Fun-Control) and pass that "
            "as --model, with a diffusers pipeline as --base-model."
        )
    return Pipeline(path.resolve(), hub_id, read_json(path / "model_index.json"))


def from_hub(name: str, flag: str, kinds: str, **options: Any) -> Path:
    """Download a snapshot of `owner/repository[@revision]`. For error messages, `kinds` says what `flag` takes."""
    missing = f"{flag} {name}: no such folder or file"
    if not (match := re.fullmatch(r"(?P<id>(?P<owner>\w[\w.-]*)/\w[\w.-]*)(@(?P<revision>\w[\w./-]*))?", name)):
        raise UserError(f"{missing}. Give {kinds}.")
    if Path(owner := match["owner"]).is_dir():
        raise UserError(f"{missing}. Give {kinds}. For a Hub id, start from a folder that has no {owner}/ in it.")
    try:
        return Path(snapshot_download(match["id"], revision=match["revision"], **options))
    except Exception as error:  # its HTTP client, and so the errors, differ by version
        _refuse_gated(match["id"], error)
        chosen = {"--revision": match["revision"], "--repo-type": options.get("repo_type")}
        arguments = " ".join([match["id"], *(f"{option} {value}" for option, value in chosen.items() if value)])
        raise UserError(
            f"{missing}, and the Hub did not supply it ({_cause(error)}). Check the spelling and the connection; for "
            f"a private or gated one, run `hf auth login`. {_offline_advice(arguments)}"
        ) from None


def fetch(spec: Located, component: str) -> Path:
    """The folder of one component of the pipeline, such as `vae`, downloaded first if the model is on the Hub."""
    if spec.hub_id:
        _download(spec.hub_id, spec.folder, component)
    folder = _folder(spec, component)
    if component.startswith("tokenizer"):  # without its vocabulary, transformers builds one that knows no word
        if vocabulary := next((p for p in (folder / "tokenizer.json", folder / "vocab.json") if p.is_file()), None):
            read_json(vocabulary)
        elif not any(folder.glob("*.model")):
            raise UserError(f"{folder} has no vocabulary, such as tokenizer.json. {_AGAIN}")
    return folder


@functools.cache  # the VAE is fetched for every sample, and each call draws progress bars
def _download(hub_id: str, snapshot: Path, component: str) -> None:
    wanted: dict[str, Any] = {"revision": snapshot.name, "allow_patterns": [f"{component}/*"]}
    advice = _offline_advice(f'{hub_id} --revision {snapshot.name} --include "{component}/*"')
    try:
        if _absent_bytes(hub_id, snapshot, component):  # but another commit may have brought the same files
            files = snapshot_download(hub_id, dry_run=True, **wanted)
            _check_disk(f"{component} of {hub_id}", sum(f.file_size for f in files if f.will_download), snapshot)
        snapshot_download(hub_id, **wanted)
    except UserError:
        raise
    except Exception as error:
        _refuse_gated(hub_id, error)
        raise UserError(
            f"Downloading {component} of {hub_id} failed ({_cause(error)}). Run again to resume. {advice}"
        ) from None
    if [path.name for path in (snapshot / component).glob("*")] in (["config.json"], ["tokenizer_config.json"]):
        raise UserError(f"The Hub's cache has only the config of {component} of {hub_id}. {advice}")


def _refuse_gated(hub_id: str, error: BaseException) -> None:
    if any(isinstance(e, huggingface_hub.errors.GatedRepoError) for e in (error, error.__cause__)):
        raise UserError(
            f"{hub_id} is gated. Accept its licence on its Hub page, then run `hf auth login` or set HF_TOKEN."
        ) from None


def _check_disk(what: str, needed: int, snapshot: Path) -> None:
    free = shutil.disk_usage(snapshot).free
    facts = f"Downloading {what} takes {_size(needed)}, and the disk of {snapshot.parents[2]} has {_size(free)} free."
    if needed > free:
        raise UserError(f"{facts} Free some space, or set HF_HOME to a folder on a larger disk.")
    if needed:
        console.say(facts)


def download_summary(spec: Model) -> str | None:
    """A line on what of the model is not downloaded yet, against the free disk. None if nothing is lacking."""
    if not spec.hub_id:
        return None
    elsewhere = {name for name in TRANSFORMERS if spec.transformers.get(name) != spec.folder / name}
    listed = {name for name, entry in read_json(spec.folder / "model_index.json").items() if isinstance(entry, list)}
    needed = sorted(listed - elsewhere - spec.single_files.keys())
    sizes = {name: size for name in needed if (size := _absent_bytes(spec.hub_id, spec.folder, name))}
    if not sizes:
        return None
    total, free = sum(sizes.values()), shutil.disk_usage(spec.folder).free
    way_out = " That may not fit: set HF_HOME to a folder on a larger disk." if total > free else ""
    return (
        f"Still to download from {spec.hub_id}: up to {_size(total)} ({', '.join(sizes)}). "
        f"The disk of {spec.folder.parents[2]} has {_size(free)} free.{way_out}"
    )


def _listing(hub_id: str, snapshot: Path, component: str) -> list[Any]:
    """The component's files at this commit, from the list that came with the first download. An old cache has none."""
    try:
        files = huggingface_hub.get_cached_repo_tree(hub_id, revision=snapshot.name)
    except huggingface_hub.errors.CachedRepoTreeNotFoundError:
        return []
    return [file for file in files if file.path.startswith(f"{component}/")]


def _absent_bytes(hub_id: str, snapshot: Path, component: str) -> int:
    return sum(file.size for file in _listing(hub_id, snapshot, component) if not (snapshot / file.path).exists())


def _size(count: int) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{count / 1e6:.1f} MB"


def _offline_advice(arguments: str) -> str:
    return f"For a machine that is offline, first run `hf download {arguments}` on one that shares its HF_HOME."


def _folder(spec: Located, component: str) -> Path:
    if not (spec.folder / component).is_dir():
        raise UserError(
            f"{spec.hub_id or spec.folder} has no {component} folder, which this transformer needs. "
            "Use its own pipeline, and copy or download all of it."
        )
    return spec.folder / component


def _cause(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:300].rstrip(". ") or type(error).__name__


def weights_path(spec: Located, component: str) -> Path:
    """The file or folder that a component's weights come from, for messages."""
    return spec.single_files[component].path if component in spec.single_files else spec.folder / component


def read_config(spec: Located, component: str) -> dict[str, Any]:
    """The config.json of a component, such as `vae`. It needs no download."""
    return read_json(spec.folder / component / "config.json")


def read_json(path: Path) -> dict[str, Any]:
    """Read one of a pipeline's JSON files."""
    try:
        return json_object(path.read_bytes(), path)
    except OSError as error:
        raise UserError(f"Cannot read {path} ({error.strerror}). {_AGAIN}") from None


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
    """A hash of files' content, independent of their paths. Of a large file, 256 evenly spaced chunks are read."""
    digest, chunk, chunks = hashlib.blake2b(digest_size=16), 2**14, 256
    for path in paths:
        for file in sorted(path.glob("[!.]*")) if path.is_dir() else [path]:
            if file.is_file():
                size = file.stat().st_size
                digest.update(size.to_bytes(8, "little"))
                with file.open("rb") as stream:
                    for offset in range(0, size, max(chunk, size // chunks)):
                        stream.seek(offset)
                        digest.update(stream.read(chunk))
    return digest.hexdigest()


def component_identity(spec: Located, *components: str) -> str:
    """A cache key that changes when these components do. It needs no download."""
    if files := [spec.single_files[name] for name in components if name in spec.single_files]:
        own = fingerprint(*(path for file in files for path in (file.path, file.config_file)))
        others = [name for name in components if name not in spec.single_files]
        return f"{own} {component_identity(spec, *others)}" if others else own
    if spec.hub_id:
        parts = "+".join(_folder(spec, component).name for component in components)  # each has a config by now
        return f"{spec.hub_id}@{spec.folder.name}/{parts}"
    return fingerprint(*(fetch(spec, component) for component in components))


def content_identity(spec: Located, identity: str) -> str:
    """`identity` with the files' hashes in place of the Hub commit, which also changes with the README."""

    def hashes(match: re.Match[str]) -> str:
        listings = [_listing(str(spec.hub_id), spec.folder, component) for component in match[1].split("+")]
        return str(sorted((f.path, f.blob_id) for files in listings for f in files)) if all(listings) else match[0]

    if not spec.hub_id:
        return identity
    return re.sub(re.escape(f"{spec.hub_id}@{spec.folder.name}/") + r"([\w+]+)", hashes, identity)


def load_tokenizer(spec: Located, component: str = "tokenizer") -> Any:
    """Load a tokenizer exactly as its tokenizer.json defines it.

    transformers 5 would rebuild it from the class that the released folders name: as Llama 2's, which drops Llama 3's
    spaces, and as T5's, which gives unknown characters another id than UMT5's.
    """
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    folder = fetch(spec, component)
    reader = PreTrainedTokenizerFast if (folder / "tokenizer.json").is_file() else AutoTokenizer
    return reader.from_pretrained(folder, padding_side="right")


def load_scheduler(spec: Model, shift: float | None = None) -> Any:
    """Make the pipeline's diffusers scheduler, with a fixed `shift` if that was chosen or differs from its config's."""
    import diffusers

    config = read_json(spec.folder / "scheduler" / "scheduler_config.json")
    key = "flow_shift" if "flow_shift" in config else "shift"
    if shift is not None and (spec.shift_chosen or shift != config.get(key, 1.0)):
        config |= {key: shift, "use_dynamic_shifting": False}  # which would take the place of the shift
    return getattr(diffusers, config["_class_name"]).from_config(config)


def load_component(cls: Any, spec: Located, component: str, dtype: torch.dtype, may_lack: tuple[str, ...] = ()) -> Any:
    """Load a frozen diffusers or transformers model. A missing weight, of which they only warn, is an error."""
    if component.startswith("text_encoder"):
        _warn_if_too_large(cls, _folder(spec, component), dtype)
    if component in spec.single_files:
        return spec.single_files[component].load(dtype).eval().requires_grad_(False)
    folder = fetch(spec, component)
    try:
        model, report = cls.from_pretrained(folder, output_loading_info=True, dtype=dtype)
    except (OSError, ValueError, RuntimeError, SafetensorError) as error:
        raise UserError(f"Cannot load {folder} ({_cause(error)}). {_AGAIN}") from error
    if missing := sorted(set(report["missing_keys"]) - set(may_lack)):
        raise UserError(f"{folder} lacks {len(missing)} weights, such as {missing[0]}. {_AGAIN}")
    return model.eval().requires_grad_(False)


def _warn_if_too_large(cls: Any, folder: Path, dtype: torch.dtype) -> None:
    """A text encoder can be larger than the transformer. It is no error, since swap or a mapped file may do."""
    with torch.device("meta"):
        model = cls(cls.config_class.from_dict(read_json(folder / "config.json")))
    needed = dtype.itemsize * sum(parameter.numel() for parameter in model.parameters())
    if needed > (free := devices.host_free()):
        console.warn(
            f"The text encoder takes {_size(needed)} of host memory, and {_size(free)} is free, so the system may kill "
            "this process. Close other programs or add swap; under WSL2, raise `memory` in .wslconfig."
        )
