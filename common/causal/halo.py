"""Encoding on the fly: each rank of a sequence group encodes its own stretch of a clip, and a halo before it."""

from contextlib import ExitStack

import torch
from torch import Tensor

from reeltune.common.causal.shots import halo_window
from reeltune.common.data.jobs import Footage
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Encoder, Tensors


class HaloEncoder:
    """The VAE stays loaded, and so counts in the run's memory plan."""

    def __init__(self, encoder: Encoder, world: World, halo: int) -> None:
        self._spec, self._world, self._halo, self._loaded = encoder.spec, world, halo, ExitStack()
        with world.no_timeout("loading the VAE"):
            self._encode = self._loaded.enter_context(encoder.video(world.device))

    def read(self, footage: Footage) -> Tensors | None:
        """This rank's frames, unless the clip ends before its stretch."""
        first, stop, _ = self._stretch(footage)
        window = halo_window(first, stop, self._halo, self._spec.temporal_scale)
        return footage.read(self._spec.fps, window) if first < stop else None

    def encode(self, footage: Footage, frames: Tensors | None) -> Tensor:
        """The whole clip's latents, from what `read` gave. All ranks of the group call this together."""
        channels, length, height, width = self._spec.latent_shape(*footage.size)
        first, stop, share = self._stretch(footage)
        own = torch.zeros(channels, share, height, width, device=self._world.device)
        if frames is not None:
            own[:, : stop - first] = self._encode(frames)["latents"][:, first - stop :]
        return self._world.sequence.gather(own, 1, length)

    def _stretch(self, footage: Footage) -> tuple[int, int, int]:
        """Where this rank's latent frames begin and end, and how many a rank has at most."""
        sequence, length = self._world.sequence, self._spec.latent_shape(*footage.size)[1]
        share = -(-length // sequence.size)
        return sequence.rank * share, min(length, (sequence.rank + 1) * share), share
