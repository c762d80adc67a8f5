"""Loading transformers to sample from, within the GPU's memory."""

from collections.abc import Sequence

import torch

from reeltune.common import console
from reeltune.common.memory import devices, offload, planner
from reeltune.common.models.transformer import Transformer

_WHOLE_CLIP_VAE = 16 * devices.GIB


def load(
    dits: Sequence[Transformer], latent_shape: tuple[int, ...], device: torch.device, spare: int | None = None
) -> bool:
    """Experts that do not fit together take turns, and blocks that do not fit are streamed. True if no weight moves.

    `spare` bytes of a GPU are left free. By default that is room to decode a whole clip, or half of a small card.
    """
    turns, streamed = False, (0,) * len(dits)
    if device.type == "cuda":
        limit = devices.limit(device)
        room = limit - min(_WHOLE_CLIP_VAE, limit // 2) if spare is None else int(devices.USABLE * limit) - spare
        demands = [dit.estimate_memory(latent_shape, takes_turns=len(dits) > 1) for dit in dits]
        plan = planner.choose(demands, room, devices.host_limit())
        console.say(str(plan))
        turns, streamed = plan.takes_turns, plan.streamed
    offloader = offload.BlockOffloader(device)
    for dit, count in zip(dits, streamed, strict=True):
        offloader.load(dit, turns)
        offloader.stream(dit, count)
    return not (turns or any(streamed))
