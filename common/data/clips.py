"""Batches of clips, each with one caption."""

import functools
import math
from collections.abc import Iterator, Sequence

import torch

from reeltune.common.data import prompts
from reeltune.common.data.batch import Batch, stack
from reeltune.common.data.config import DataConfig
from reeltune.common.data.loader import Loader
from reeltune.common.data.prompt_files import Request
from reeltune.common.data.prompts import Prompt
from reeltune.common.data.samples import Sample
from reeltune.common.data.store import Store
from reeltune.common.models.spec import Tensors


class Clips(Loader[Sample, Batch]):
    def __init__(self, cfg: DataConfig, store: Store, samples: Sequence[Sample], requests: Sequence[Request]) -> None:
        super().__init__(cfg, store, samples)
        self._requests = requests
        self.has_video = bool(self._samples[0].media)
        """False for prompts alone, whose batches have zero latents."""
        size = max((sample.bucket.size for sample in self._samples), key=math.prod)
        self.largest_shape = cfg.batch_size, *self._spec.latent_shape(*size)
        sizes = [request.job.size for request in requests]
        self.sample_shape = self._spec.latent_shape(*max(sizes, key=math.prod)) if sizes else None

    def at(self, step: int) -> Iterator[Batch]:
        yield from [self.largest()] * self._cfg.grad_accum if self.probing else super().at(step)

    def largest(self) -> Batch:
        """A micro-batch that needs as much memory as any."""
        sample = max(self._samples, key=lambda s: (math.prod(s.bucket.size), len(s.bucket.media)))
        caption = max((caption for s in self._samples for caption in s.row.captions), key=len)
        size = self._cfg.batch_size
        return self._batch([sample] * size, [caption] * size).to(self._world.device)

    @functools.cached_property
    def prompts(self) -> list[Prompt[Tensors]]:
        return [prompts.load(request, self._cfg.negative_prompt, self._store) for request in self._requests]

    @functools.cached_property
    def negative(self) -> Tensors:
        """The negative prompt's text conditioning, as a batch of one on the CPU."""
        return stack([self._text(self._cfg.negative_prompt)])

    def _alone(self, sample: Sample) -> Batch:
        return self._batch([sample], [sample.row.captions[0]])

    def _load(self, samples: list[Sample], picks: list[float | None], step: int, first: int) -> Batch:
        captions = [
            "" if pick is None else sample.row.caption(pick) for sample, pick in zip(samples, picks, strict=True)
        ]
        return self._batch(samples, captions, step, first).pinned(self._world.device)

    def _batch(self, samples: list[Sample], captions: list[str], step: int = 0, first: int = 0) -> Batch:
        tensors = stack([self._clip(sample) for sample in samples])
        clean = tensors.pop("latents").float()
        places = {caption: place for place, caption in enumerate(dict.fromkeys(captions))}
        texts = stack([self._text(caption) for caption in places])
        order = torch.tensor([places[caption] for caption in captions])
        conditioning = {name: tensor.index_select(0, order) for name, tensor in texts.items()} | tensors
        return Batch(clean, conditioning, tuple(sample.name for sample in samples), (self._cfg.seed, step), first)
