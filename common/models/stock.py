"""A model as stock diffusers reads and runs it: the reference of --verify. Each family subclasses `Stock`."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor

from reeltune.common import rng, schedulers
from reeltune.common.memory import devices
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub, lora_files, weight_files

MAX_TOKENS = 5000
"""The clip is cropped to this. A 14B model's stock block then takes about 7 GiB in fp32, with its backward pass."""
_BYTES_PER_TOKEN = 3 * 2**20  # a GPU with less than 15 GiB gets fewer tokens in proportion
_MIN_TOKENS, _MAX_FRAMES, _SIGMA = 500, 3, 0.7


class Stock:
    """Calls diffusers' own transformer, pipeline and converters, and none of our forward pass or encoders.

    A family must give `velocity`. What it leaves out of the rest is not compared.
    """

    spec: Spec
    lora_files: tuple[str, ...] = (lora_files.DIFFUSERS_FILE,)
    """The exported files that diffusers can read."""

    def __init__(self, model: Any) -> None:
        """`model` is our transformer, without weights."""
        self.model, self.spec = model, model.spec

    @property
    def transformer_class(self) -> Any:
        """The diffusers class that ours derives from."""
        return next(cls for cls in type(self.model).__mro__ if cls is getattr(diffusers, cls.__name__, None))

    @property
    def pipeline_class(self) -> Any:
        """The diffusers pipeline whose loader reads the exported LoRA."""
        return getattr(diffusers, hub.read_json(self.spec.folder / "model_index.json")["_class_name"])

    def inputs(self, encoded: Tensors) -> tuple[Tensor, Tensor, Tensors]:
        """Both transformers' noisy latents, sigma and conditioning, from a cached sample as a batch of one."""
        frames, height, width = self._cropped_size(encoded["latents"].shape)
        cropped = {name: x[:, :, :frames, :height, :width] if x.ndim == 5 else x for name, x in encoded.items()}
        latents = cropped.pop("latents").float()
        noise, sigma = torch.randn(latents.shape, generator=rng.generator("verify")), torch.tensor([_SIGMA])
        return schedulers.add_noise(latents, noise, sigma), sigma, cropped

    def velocity(self, transformer: Callable[..., Any], latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Any:
        """Call the stock `transformer` on fp32 `inputs` as its pipeline does, and return what ours returns."""
        raise NotImplementedError

    def text(self, caption: str, device: torch.device) -> Tensors:
        """What `Encoder.text` gives for a caption, from the stock pipeline."""
        return {}

    def latents(self, media: Tensors, device: torch.device) -> Iterator[Tensors]:
        """What `Encoder.video` gives for `media`, or for its first frames, in each way that the VAE may have run."""
        yield from ()

    def convert(self, original: Tensors) -> Tensors:
        """diffusers' converter from a single file's names to its own."""
        return {}

    def weights(self, shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Callable[[], Tensor]]:
        """Readers for those of these weights that diffusers finds in the model's files without our key map."""
        entry = getattr(self.spec, "entry", None)  # Wan's choice among the models of one pickle
        stored = weight_files.open_weights(self.spec.transformers[self.model.component], weight_files.KeyMap({}), entry)
        if shapes.keys() <= stored.shapes.keys():
            return {name: lambda name=name: stored[name] for name in shapes}  # type: ignore[misc]
        converted = lru_cache(2)(lambda key: self.convert({key: stored[key]}))  # one fused layer gives several
        readers: dict[str, Any] = {}
        for key, shape in stored.shapes.items():
            with suppress(RuntimeError):  # a converter may assume the released model's width
                for name, value in self.convert({key: torch.empty(shape, device="meta")}).items():
                    if shapes.get(name) == value.shape:
                        readers[name] = lambda key=key, name=name: converted(key)[name]
        return readers

    def read_lora(self, path: Path) -> Tensors:
        """An exported file as `load_lora_weights` reads it."""
        return self.pipeline_class.lora_state_dict(str(path.parent), weight_name=path.name)

    def _cropped_size(self, shape: torch.Size) -> list[int]:
        """The first frames, with the longer side halved until the tokens are few enough."""
        size, multiple = [min(shape[2], _MAX_FRAMES), *shape[3:]], self.spec.size_multiple // self.spec.spatial_scale
        most, device = MAX_TOKENS, devices.in_use()
        if device.type == "cuda":
            most = min(most, max(_MIN_TOKENS, devices.limit(device) // _BYTES_PER_TOKEN))
        while self.model.count_tokens((shape[1], *size)) > most:
            side = 1 if size[1] > size[2] else 2
            size[side] = math.ceil(size[side] / 2 / multiple) * multiple
        return size
