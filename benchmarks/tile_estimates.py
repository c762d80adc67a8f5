"""Which estimate of a tile pair's attention gives the sampled backward the least variance, on trained attention?

    python -m benchmarks.tile_estimates                     # the toy Wan at 49x128x128, in tiles of 2x2x2
    python -m benchmarks.tile_estimates --image photo.jpg   # facebook/dinov2-small at 896x896, in tiles of 64

It prints the variance of dQ, dK and dV over their squared norms, averaged over the three and over the layers. That is
computed from every pair's true contribution, as for independent draws, so it has no noise of its own.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
import tyro
from PIL import Image
from torch import Tensor

from reeltune import ASSETS
from reeltune.common import rng
from reeltune.common.attention import Grid, aten
from reeltune.kernels import sampled_pairs
from reeltune.kernels.sampled_backward import TiledReference
from toy import clips, score, vae, wan


@dataclass(frozen=True)
class Config:
    image: Path | None = None
    """A photograph for DINOv2. Default: measure the toy."""
    shares: tuple[float, ...] = (0.125, 0.25)


def attention_calls(loss: Callable[[], Tensor], tokens: int) -> Iterator[list[Tensor]]:
    """q, k, v and dO [batch, tokens, heads, d] of each self-attention that `loss` differentiates."""
    sdpa, calls = F.scaled_dot_product_attention, []

    def recording(query: Tensor, key: Tensor, value: Tensor, **options: Any) -> Tensor:
        out = sdpa(query, key, value, **options)
        if key.shape[2] == tokens and out.requires_grad:
            calls.append((query, key, value, out))
        return out

    with mock.patch.object(F, "scaled_dot_product_attention", recording):
        value = loss()
    for call, d_out in zip(calls, torch.autograd.grad(value, [call[3] for call in calls]), strict=True):
        yield [x.detach().transpose(1, 2) for x in (*call[:3], d_out)]


def toy_calls() -> Iterator[list[Tensor]]:
    """The flow-matching loss on four clips, each at its own noise level."""
    pipeline, prompts, generator = score.open_pipeline(ASSETS / "toy-wan"), clips.prompts(4), rng.generator(0)
    with torch.no_grad():
        latents = wan.encode(pipeline.vae, vae.to_pixels(clips.render(clips.stage(prompts, 49, 128, generator))))
        captions = [prompt.caption for prompt in prompts]
        text = pipeline.encode_prompt(captions, do_classifier_free_guidance=False, max_sequence_length=512)[0]
    noise, sigma = torch.randn(latents.shape, generator=generator), torch.tensor([0.3, 0.6, 0.8, 0.95])
    noisy = torch.lerp(latents, noise, sigma.view(-1, 1, 1, 1, 1))
    model = pipeline.transformer.requires_grad_()
    return attention_calls(lambda: F.mse_loss(model(noisy, 1000 * sigma, text).sample, noise - latents), 13 * 8 * 8)


def dino_calls(path: Path) -> Iterator[list[Tensor]]:
    """The distance between the features of a picture and of a noisy copy. The class token is moved to the end."""
    from transformers import AutoModel

    model = AutoModel.from_pretrained("facebook/dinov2-small", attn_implementation="sdpa")
    pixels = torch.from_numpy(np.array(Image.open(path).convert("RGB").resize((896, 896)))).permute(2, 0, 1)[None]
    pixels = (pixels / 255 - 0.45) / 0.225
    with torch.no_grad():
        target = model(pixels).last_hidden_state
    noisy = pixels + 0.3 * torch.randn(pixels.shape, generator=rng.generator(0))
    calls = attention_calls(lambda: F.mse_loss(model(noisy).last_hidden_state, target), 64 * 64 + 1)
    return ([x.roll(-1, 1) for x in call] for call in calls)


def head_variances(tensors: list[Tensor], grid: Grid, edge: int, shares: tuple[float, ...]) -> dict[Any, Tensor]:
    """For one head: by (estimate, share), the variances of dQ, dK and dV; and under "norm", their squared norms."""
    q, k, v, d_out = tensors
    out, lse, backward = aten.attend("sdpa", q, k, v)
    tiled, size = TiledReference(q, k, v, out, lse, d_out, grid, edge), edge**3
    found: dict[Any, Tensor] = {"norm": torch.stack([x.square().sum() for x in backward(d_out, q, k, v, out, lse)])}
    q, k, v, d_out, out, lse = (x[:, tiled.order, 0].unflatten(1, (-1, size)) for x in (*tensors, out, lse))
    scale = q.shape[-1] ** -0.5
    p = (torch.einsum("biqd,bjkd->bijqk", q, k) * scale - lse[:, :, None, :, None]).exp()
    ds = p * (torch.einsum("biqd,bjkd->bijqk", d_out, v) - (d_out * out).sum(-1)[:, :, None, :, None]) * scale
    products = (ds, k[:, None]), (ds.mT, q[:, :, None]), (p.mT, d_out[:, :, None])
    squares = torch.stack([(a @ b).square().sum((3, 4)) for a, b in products])

    masses = {
        "none: uniform": torch.ones_like(squares[0]),
        "tile means": (q.mean(2) @ k.mean(2).mT * scale).softmax(-1),
    }
    masses |= {f"{n} of {size} queries": tiled.mass(n)[:, 0] for n in (1, 2, 4, 8, 16) if n < size}
    for name, mass in (masses | {"all queries": p.sum((3, 4))}).items():
        for share in shares:
            odds = sampled_pairs.CERTAIN / sampled_pairs.chances_reference(mass, share) - 1
            found[name, share] = (squares * odds).sum((1, 2, 3))
    return found


def main(cfg: Config) -> None:
    calls, grid, edge = (dino_calls(cfg.image), (1, 64, 64), 4) if cfg.image else (toy_calls(), (13, 8, 8), 2)
    table: dict[str, dict[float, list[float]]] = defaultdict(lambda: defaultdict(list))
    for call in calls:
        heads = [
            head_variances(list(x), grid, edge, cfg.shares) for x in zip(*(x.split(1, 2) for x in call), strict=True)
        ]
        layer = {key: torch.stack([head[key] for head in heads]).sum(0) for key in heads[0]}
        norm = layer.pop("norm")
        for (name, share), variance in layer.items():
            table[name][share].append((variance / norm).mean().item())
    for name, row in table.items():
        print(f"{name:<18}", *(f"{fmean(layers):8.3f} at {share:g}" for share, layers in row.items()))


if __name__ == "__main__":
    main(tyro.cli(Config))
