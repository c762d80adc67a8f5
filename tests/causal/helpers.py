"""A tiny model of three heads, random conditioning, and attention by a plain mask as the oracle."""

import torch

from reeltune.common import rng
from reeltune.common.causal.conditioning import BlockConditioning
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from tests import tiny


def load(folder, device="cpu", dtype=torch.float32):
    model = wan.build(wan.read_spec(str(folder)), ModelConfig(full=True))
    model.configure(torch.device(device), dtype)
    return model.load_weights(device)


def noise(*shape, key="noise"):
    return torch.randn(shape, generator=rng.generator(key, *shape))


def clip(conditioning, key, area=(4, 6)):
    return noise(len(conditioning.text), tiny.CHANNELS, sum(conditioning.sizes), *area, key=key)


def conditioning(sizes, batch=2, given=False, cuts=(), area=(4, 6)):
    """A prompt for each block, but the last two share one."""
    prompts = tuple(min(block, max(0, len(sizes) - 2)) for block in range(len(sizes)))
    first = noise(batch, tiny.CHANNELS, 1, *area, key="first") if given else None
    return BlockConditioning(
        tuple(sizes), noise(batch, len(sizes), 5, tiny.TEXT_WIDTH), prompts, frozenset(cuts), first
    )


def masked_attention(q, k, v, sees):
    logits = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    return torch.einsum("bhqk,bkhd->bqhd", logits.masked_fill(~sees, -torch.inf).softmax(-1), v)


def distance(ours, theirs):
    ours, theirs = ours.detach().double().cpu(), theirs.detach().double().cpu()
    return ((ours - theirs).norm() / theirs.norm()).item()


def gradients(model, loss):
    return torch.cat([grad.flatten() for grad in torch.autograd.grad(loss, list(model.parameters()))])
