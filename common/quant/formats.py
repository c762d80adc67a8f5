"""The fp8 and NVFP4 formats: how each stores a weight, and a linear layer's forward and backward matmuls in it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from reeltune.common import rng
from reeltune.kernels import fp8, nvfp4

StoredWeight = Sequence[Tensor]
"""One layer's weight and scales, in the order of its format's `layout`."""
Layout = dict[str, tuple[tuple[int, ...], torch.dtype]]

_TOP_CODES = (448.0, 416.0, 384.0, 352.0, 320.0, 288.0, 256.0, 240.0)  # one for each of E4M3's mantissas


class Product(NamedTuple):
    """A matmul's result, still to be multiplied by a scale for its rows and one for its columns."""

    values: Tensor
    rows: Tensor | None
    columns: Tensor | None


class Format(Protocol):
    """A quantisation format. W' is W transposed, and dy is the gradient of a layer's output."""

    def layout(self, height: int, width: int) -> Layout:
        """The parameters that take a weight's place. If there are none, the weight stays as it is."""

    def store(self, weight: Tensor, compute_dtype: torch.dtype) -> StoredWeight:
        """Quantise a weight into the tensors of `layout`."""

    def outputs(self, x: Tensor, layers: Sequence[StoredWeight]) -> Iterator[Product]:
        """x W' for each layer."""

    def input_gradient(self, dys: Sequence[Tensor], layers: Sequence[StoredWeight]) -> Product:
        """The sum of dy W over the layers."""

    def weight_gradients(self, dys: Sequence[Tensor], x: Tensor) -> Iterator[Tensor]:
        """dy' x for each layer."""


class RoundingSeeds:
    """The seeds of stochastic rounding in a backward pass. They follow from a key, so a resumed run repeats them."""

    def __init__(self) -> None:
        self.start(0)

    def start(self, seed: int, *key: int | str) -> None:
        """Begin the sequence of seeds for one backward pass."""
        self.seed, self._key, self._count = seed, key, 0

    def next(self) -> int:
        """The seed for the next tensor that is rounded."""
        self._count += 1
        return rng.generator(self.seed, "rounding", *self._key, self._count).initial_seed()


@dataclass(frozen=True)
class Fp8:
    """Frozen E4M3 weights with a scale for each row. In an fp8 matmul, each token has a scale of its own too."""

    matmuls: bool
    """If false, the weights are dequantised for each matmul, and nothing else is rounded."""

    def layout(self, height: int, width: int) -> Layout:
        return {"weight": ((height, width), fp8.E4M3), "weight_scale": ((height,), torch.float32)}

    def store(self, weight: Tensor, compute_dtype: torch.dtype) -> StoredWeight:
        """Scale each row's maximum to 448, unless another scale is lossless, as for a row from an fp8 file."""
        weight = weight.to(torch.float32, copy=True)
        largest = torch.linalg.vector_norm(weight, torch.inf, 1).clamp(min=1e-30)
        scales = largest / weight.new_tensor(_TOP_CODES)[:, None]
        sample = weight[:, :: max(1, weight.shape[1] // 64)] / scales[..., None]
        exact = torch.isclose(sample.to(fp8.E4M3).float(), sample, 1e-5, 0).all(2)
        scale = scales.gather(0, exact.byte().argmax(0, keepdim=True))[0]  # the first that is exact, or else 448
        return weight.div_(scale[:, None]).to(fp8.E4M3), scale

    def outputs(self, x: Tensor, layers: Sequence[StoredWeight]) -> Iterator[Product]:
        if not self.matmuls:
            return (Product(x @ codes.to(x.dtype).T, None, scale) for codes, scale in layers)
        rounded, rows = fp8.quantise_rows([x])
        one = _one(x.device)
        return (Product(fp8.matmul(rounded, codes, one, x.dtype), rows, scale) for codes, scale in layers)

    def input_gradient(self, dys: Sequence[Tensor], layers: Sequence[StoredWeight]) -> Product:
        dtype, (weights, scales) = dys[0].dtype, zip(*layers, strict=True)
        if not self.matmuls:
            widened = (torch.mul(w.to(dtype), s[:, None], out=torch.empty_like(w, dtype=dtype)) for w, s in layers)
            return Product(_summed(zip(dys, widened, strict=True)), None, None)
        # The weights' scales lie along the summed axis here, so they go into the gradient before it is rounded.
        rounded, rows = fp8.quantise_rows(dys, torch.cat(scales))
        return Product(fp8.matmul(rounded, fp8.transposed(weights), _one(rows.device), dtype), rows, None)

    def weight_gradients(self, dys: Sequence[Tensor], x: Tensor) -> Iterator[Tensor]:
        raise NotImplementedError("fp8 weights are frozen")


@dataclass(frozen=True)
class Nvfp4:
    """Emulated FP4 matmuls, forward and backward (NVIDIA, "Pretraining Large Language Models with NVFP4")."""

    packed: bool
    """If false, the layer keeps a master weight, which is quantised again for each matmul."""
    seeds: RoundingSeeds

    def layout(self, height: int, width: int) -> Layout:
        packed: Layout = {
            "weight": ((height, width // 2), torch.uint8),
            "weight_tiles": ((height // nvfp4.BLOCK, width // nvfp4.BLOCK), fp8.E4M3),
            "weight_scale": ((1,), torch.float32),
        }
        return packed if self.packed else {}

    def store(self, weight: Tensor, compute_dtype: torch.dtype) -> StoredWeight:
        return nvfp4.pack(weight.to(compute_dtype))

    def outputs(self, x: Tensor, layers: Sequence[StoredWeight]) -> Iterator[Product]:
        rounded, scale = nvfp4.round_rows(x)
        for weight, weight_scale in (self._weight(tensors, x.dtype) for tensors in layers):
            yield Product(rounded @ weight.T, scale, weight_scale)

    def input_gradient(self, dys: Sequence[Tensor], layers: Sequence[StoredWeight]) -> Product:
        total = None
        for dy, tensors in zip(dys, layers, strict=True):
            rounded, scale = nvfp4.round_rows(dy, self.seeds.next())
            weight, weight_scale = self._weight(tensors, dy.dtype)
            if len(dys) == 1:
                return Product(rounded @ weight, scale, weight_scale)
            part, both = rounded @ weight, scale * weight_scale
            total = part.mul_(both) if total is None else total.addcmul_(part, both)
        assert total is not None
        return Product(total, None, None)

    def weight_gradients(self, dys: Sequence[Tensor], x: Tensor) -> Iterator[Tensor]:
        """Both operands get a random Hadamard transform along the tokens, which spreads outliers and cancels out."""
        rotation = _rotation(self.seeds.seed, x.device, x.dtype)

        def rotated(y: Tensor) -> Tensor:
            padded = F.pad(y.T, (0, -len(y) % nvfp4.BLOCK))
            return (padded.reshape(-1, nvfp4.BLOCK) @ rotation).view(len(padded), -1)

        x, forward_scale = nvfp4.round_rows(x)  # the input as the forward pass saw it
        x, x_scale = nvfp4.round_rows(rotated(x))
        for dy in dys:
            rounded, scale = nvfp4.round_rows(rotated(dy), self.seeds.next())
            yield (rounded @ x.T) * (scale * x_scale * forward_scale)

    def _weight(self, tensors: StoredWeight, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        if self.packed:
            return nvfp4.unpack(tensors[0], tensors[1], dtype), tensors[2]
        return nvfp4.round_weight(tensors[0].to(dtype))  # cast first, as a sharding backend would have


def has_fp8_matmuls(device: torch.device) -> bool:
    """Whether the device has fp8 tensor cores: Ada, Hopper and later. AMD's fp8 formats differ by generation."""
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def _summed(pairs: Iterator[tuple[Tensor, Tensor]]) -> Tensor:
    total = torch.mm(*next(pairs))
    for dy, weight in pairs:
        total.addmm_(dy, weight)
    return total


@cache
def _one(device: torch.device) -> Tensor:
    return torch.ones((), device=device)


@cache
def _rotation(seed: int, device: torch.device, dtype: torch.dtype) -> Tensor:
    """An orthogonal 16x16 Hadamard matrix with random signs, the same for the whole run."""
    two = torch.tensor([[1.0, 1.0], [1.0, -1.0]])
    four = torch.kron(two, two)
    signs = 2 * torch.randint(2, (nvfp4.BLOCK, 1), generator=rng.generator(seed, "hadamard")) - 1
    return (signs * torch.kron(four, four) / 4).to(device, dtype)
