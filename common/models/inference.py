"""Loading transformers for sampling, within the GPU's memory."""

import math
from collections.abc import Sequence

import torch

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, offload, planner
from reeltune.common.memory.devices import GIB
from reeltune.common.models.transformer import Transformer

_WHOLE_CLIP_VAE = 16 * GIB


def load(
    dits: Sequence[Transformer], latent_shape: tuple[int, ...], device: torch.device, spare: int | None = None
) -> bool:
    """Load the weights, swapping experts and streaming blocks that do not fit. Returns whether all stay on the device.

    `spare` bytes of a GPU are left free. By default that is room to decode a whole clip, or half of a small GPU.
    """
    takes_turns, streamed = False, (0,) * len(dits)
    if device.type == "cuda":
        limit = devices.limit(device)
        room = limit - min(_WHOLE_CLIP_VAE, limit // 2) if spare is None else int(devices.USABLE * limit) - spare
        estimates = [dit.estimate_memory(latent_shape, takes_turns=len(dits) > 1) for dit in dits]
        plan = planner.choose(estimates, room, devices.host_limit())
        console.say(str(plan))
        takes_turns, streamed = plan.takes_turns, plan.streamed
    offloader = offload.BlockOffloader(device)
    for dit, count in zip(dits, streamed, strict=True):
        offloader.load(dit, takes_turns)
        offloader.stream(dit, count)
    return not (takes_turns or any(streamed))


def kv_cache_bytes(dit: Transformer, latent_shape: tuple[int, ...], frames: float) -> int:
    """The size on one device of the keys and values of `frames` latent frames, for a batch of this shape."""
    whole = math.ceil(frames)
    if not whole:
        return 0
    return round(dit.estimate_memory((*latent_shape[:-3], whole, *latent_shape[-2:])).cache_bytes * frames / whole)


def decoder_bytes(dit: Transformer, latent_shape: tuple[int, ...]) -> int:
    """The device memory that the VAE takes to decode a causal stream of this frame size."""
    return math.prod(latent_shape[-2:]) * dit.spec.spatial_scale**2 * dit.spec.stream_decoder_bytes


def stream_bytes(
    dit: Transformer, latent_shape: tuple[int, ...], cached_frames: float, device: torch.device, advice: str
) -> int:
    """The memory of a causal stream's KV caches and decoder. If the GPU has less, the error ends in `advice`."""
    needed = kv_cache_bytes(dit, latent_shape, cached_frames) + decoder_bytes(dit, latent_shape)
    if device.type == "cuda" and needed > devices.limit(device):
        raise UserError(
            f"The KV cache and the decoder take {needed / GIB:.1f} GiB, and the GPU has "
            f"{devices.limit(device) / GIB:.1f}. {advice}"
        )
    return needed
