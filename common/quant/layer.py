"""Quantised linear layers: making them on a model that has no weights yet, loading them, and running them."""

from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Literal

import torch
from torch import Tensor, nn

from reeltune.common.quant.formats import Format, Fp8, Nvfp4, Product, RoundingSeeds, has_fp8_matmuls
from reeltune.kernels.scale_update import scale_update_

Precision = Literal["bf16", "fp8", "nvfp4"]

_MULTIPLE = 16  # of both sizes of a weight, for fp8 tensor cores and for NVFP4's tiles


class Linear(nn.Linear):
    """A quantised linear layer. Its codes and scales are frozen parameters, which shard and stream with the block."""

    format: Format
    stored: tuple[str, ...]
    """The names of the parameters that replace the weight. There are none if it is a master weight."""

    def forward(self, input: Tensor) -> Tensor:
        return linears(input, [self], None, [None])[0]

    def tensors(self) -> list[Tensor]:
        """The codes and scales, or the master weight."""
        return [getattr(self, name) for name in self.stored or ("weight",)]

    def load(self, weight: Tensor, compute_dtype: torch.dtype, device: torch.device | str) -> None:
        """Quantise `weight` into this layer. A GPU in use does the work, even for weights that go to the host."""
        worker = "cuda" if torch.device(device).type == "cpu" and torch.cuda.is_initialized() else device
        for name, value in zip(self.stored, self.format.store(weight.to(worker), compute_dtype), strict=True):
            setattr(self, name, nn.Parameter(value.to(device), requires_grad=False))


def convert(
    blocks: Iterable[nn.Module], precision: Precision, masters: bool, device: torch.device, seeds: RoundingSeeds
) -> None:
    """Turn the blocks' linear layers, still on the meta device, into quantised ones. Adapters are left as they are."""
    usual: Format = Fp8(has_fp8_matmuls(device)) if precision == "fp8" else Nvfp4(not masters, seeds)
    for name, layer in _candidates(blocks):
        # A norm's linear layer modulates every token from one input, so its errors would not average out.
        modulates = name.startswith("norm")
        if layer.in_features % _MULTIPLE or layer.out_features % _MULTIPLE or (modulates and masters):
            continue
        layer.__class__, layer.format = Linear, Fp8(matmuls=False) if modulates else usual
        layout = layer.format.layout(layer.out_features, layer.in_features)
        layer.stored = tuple(layout)
        for leaf, (shape, dtype) in layout.items():
            setattr(layer, leaf, nn.Parameter(torch.empty(shape, dtype=dtype, device="meta"), requires_grad=False))


def describe(blocks: Iterable[nn.Module]) -> str:
    """A line for the console: how many linear layers run in which format."""
    layers = (layer for _, layer in _candidates(blocks))
    kinds = Counter(_describe(layer.format) if isinstance(layer, Linear) else "not quantised" for layer in layers)
    return "; ".join(f"{count} linear layers {kind}" for kind, count in kinds.most_common())


def scratch_share(precision: Precision, masters: bool) -> float:
    """The memory of the quantised operands that are alive at once, as a share of a block's backward scratch.

    The widest operand is about two thirds of that. fp8 copies it at half size, and NVFP4 at full size, or three times
    for a weight gradient.
    """
    return 2.0 if masters else {"bf16": 0.0, "fp8": 1 / 3, "nvfp4": 2 / 3}[precision]


def is_stored(name: str, parameter: Tensor) -> bool:
    """Whether a parameter is codes or scales, whose dtype must never change."""
    return parameter.dtype.itemsize == 1 or name.endswith(".weight_scale")


def file_shapes(model: nn.Module) -> dict[str, tuple[int, ...]]:
    """Each parameter's shape as it was before `convert`."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    for name, layer in model.named_modules():
        if isinstance(layer, Linear):
            shapes[f"{name}.weight"] = layer.out_features, layer.in_features
            for scale in layer.stored[1:]:
                del shapes[f"{name}.{scale}"]
    return shapes


def linears(
    x: Tensor, layers: Sequence[Linear], down: Tensor | None, ups: Sequence[Tensor | None]
) -> tuple[Tensor, ...]:
    """Apply layers of one format to one input, which is quantised once.

    `ups` has each layer's LoRA B matrix or None, and `down` stacks the matching A matrices.
    """
    tensors = [tensor for layer in layers for tensor in layer.tensors()]
    return _Linears.apply(layers[0].format, len(layers), x, down, *ups, *(layer.bias for layer in layers), *tensors)


def _candidates(blocks: Iterable[nn.Module]) -> list[tuple[str, Any]]:
    modules = (named for block in blocks for named in block.named_modules())
    return [(name, module) for name, module in modules if isinstance(module, nn.Linear) and ".lora_" not in name]


def _describe(format: Format) -> str:
    if isinstance(format, Nvfp4):
        weights = "packed in NVFP4" if format.packed else "in NVFP4 with master weights"
        return f"{weights} (FP4 matmuls are emulated, which is slower than bf16)"
    if isinstance(format, Fp8) and format.matmuls:
        return "in fp8, with fp8 matmuls"
    return "stored in fp8, without fp8 matmuls (they save memory, not time)"


class _Linears(torch.autograd.Function):
    """Quantised layers with LoRA: y = x W' + b + (x A') B'. Only the matmuls with W are quantised."""

    @staticmethod
    def forward(ctx: Any, format: Format, count: int, x: Tensor, down: Tensor | None, *rest: Any) -> tuple[Tensor, ...]:
        ups, biases, layers = _unflatten(rest, count)
        rows = x.reshape(-1, x.shape[-1])
        low = None if down is None else rows @ down.to(x.dtype).T
        products, outputs = format.outputs(rows, layers), []
        for product, own, up, bias in zip(products, _split_by_layer(low, ups), ups, biases, strict=True):
            y = scale_update_(*product, own, None if up is None else up.to(x.dtype), bias)
            outputs.append(y.view(*x.shape[:-1], -1))
        ctx.format, ctx.shape = format, x.shape
        needs_input = ctx.needs_input_grad[3] or any(ctx.needs_input_grad[4 + 2 * count :])
        ctx.save_for_backward(x if needs_input else None, low, down, *rest)
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor | None, ...]:
        x, low, down, *rest = ctx.saved_tensors
        ups, _, layers = _unflatten(rest, len(d_outputs))
        wants_x, wants_down, *wanted = ctx.needs_input_grad[2:]
        wants_ups, wants_biases, wants_tensors = _unflatten(wanted, len(d_outputs))
        rows: Any = None if x is None else x.reshape(-1, x.shape[-1])
        dys = [dy.reshape(-1, dy.shape[-1]) for dy in d_outputs]
        dtype = dys[0].dtype

        per_layer = zip(dys, _split_by_layer(low, ups), wants_ups, strict=True)
        d_ups = [dy.T @ own if wants else None for dy, own, wants in per_layer]
        d_biases = [dy.sum(0) if wants else None for dy, wants in zip(dys, wants_biases, strict=True)]
        d_lows = [dy @ up.to(dtype) for dy, up in zip(dys, ups, strict=True) if up is not None]
        d_low: Any = torch.cat(d_lows, 1) if d_lows else None
        dx = None
        if wants_x:
            product: Product = ctx.format.input_gradient(dys, layers)
            dx = scale_update_(*product, d_low, None if down is None else down.to(dtype).T, None).view(ctx.shape)
        d_tensors = [None] * (len(rest) - 2 * len(dys))
        if any(wants[0] for wants in wants_tensors):  # master weights, of which each layer holds just one
            d_tensors = list(ctx.format.weight_gradients(dys, rows))
        return None, None, dx, d_low.T @ rows if wants_down else None, *d_ups, *d_biases, *d_tensors


def _unflatten(flat: Sequence[Any], count: int) -> tuple[Sequence[Any], Sequence[Any], list[list[Any]]]:
    """Split the function's flat arguments into up matrices, biases and each layer's stored tensors."""
    tensors = iter(flat[2 * count :])
    return flat[:count], flat[count : 2 * count], [list(islice(tensors, len(flat) // count - 2)) for _ in range(count)]


def _split_by_layer(low: Tensor | None, ups: Sequence[Tensor | None]) -> list[Any]:
    """Each layer's columns of x A'."""
    parts = iter(() if low is None else low.split([up.shape[1] for up in ups if up is not None], 1))
    return [None if up is None else next(parts) for up in ups]
