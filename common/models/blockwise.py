"""Comparing our transformer with stock diffusers, with only one block's weights on the device at a time.

Stock runs first, in fp32, and each block's output is kept on the host. Then ours runs, and each of its blocks' outputs
is compared with stock's and replaced by it. So errors do not add up, and the first block that differs is the one at
fault. What counts as rounding is measured on the same weights: it is a multiple of the stock block's own error in bf16.
"""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate import init_empty_weights
from peft import LoraConfig, inject_adapter_in_model
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from reeltune.common import rng
from reeltune.common.memory.offload import tensors_in
from reeltune.common.models.spec import Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.models.transformer import Transformer

_ROUNDING_MULTIPLES = {"bf16": (4, 8), "fp8": (32, 32), "nvfp4": (96, 96)}
"""By --base-precision, how many times stock's error in bf16 our outputs and gradients may have.

fp8 rounds 16 times as coarsely. Under sharp attention a few near ties decide a gradient's error, so it varies widely.
"""
_FLOOR = {torch.bfloat16: 0.02, torch.float32: 0.001}
"""Added to that by compute dtype, for the embeddings that every block reads."""
_EDGE = 3  # floors, for the first block and the output, which have the layers outside the blocks before them


class Difference(NamedTuple):
    """A relative error of ours against stock, and the most that rounding explains."""

    where: str
    error: float
    limit: float


@dataclass
class _Result:
    """What one block gave. Only the first and the last block have gradients."""

    outputs: list[Tensor]
    gradients: Tensors

    def errors(self, expected: "_Result") -> tuple[float, float]:
        """The mean error of a token, so that a few huge activations hide no fault, and that of a LoRA matrix."""
        pairs = zip(self.outputs, expected.outputs, strict=True)
        output = torch.stack([_row_errors(found, wanted).mean() for found, wanted in pairs]).max().item()
        if not expected.gradients:
            return output, 0.0
        distances = torch.stack([(self.gradients[name] - x).norm() for name, x in expected.gradients.items()])
        norms = torch.stack([x.norm() for x in expected.gradients.values()])
        return output, (distances / norms.clamp(min=0.1 * norms.mean())).mean().item()  # a tiny gradient is all noise


class Comparison:
    """One forward pass of both models on the same inputs and LoRA, with two blocks' backward passes."""

    def __init__(self, ours: Transformer, stock: Stock, lora: LoraConfig, device: torch.device) -> None:
        """`ours` is configured, has the adapter that `lora` describes, and no weights yet. It is used up."""
        self.ours, self._stock, self._device = ours, stock, device
        with init_empty_weights(include_buffers=False):
            self._theirs = stock.transformer_class.from_config(dict(ours.spec.config)).eval()
        shapes = {name: tuple(value.shape) for name, value in self._theirs.state_dict().items()}
        shapes = {name: shape for name, shape in shapes.items() if name in ours.files()}
        self._readers = stock.weights(shapes)
        self.unconverted = len(shapes) - len(self._readers)
        """How many weights diffusers cannot find in the files, and so gets through our key map."""
        with torch.device("meta"):
            inject_adapter_in_model(lora, self._theirs)
        names = {module: name for name, module in ours.named_modules()}
        self._blocks = [names[block] for block in ours.block_list()]
        self._with_gradients = self._blocks[0], self._blocks[-1]
        self._expected: dict[str, _Result] = {}
        self._rounding: dict[str, tuple[float, float]] = {}
        self.blocks: list[Difference] = []
        self.gradients: list[Difference] = []
        self.not_finite_in_stock: str | None = None
        """The first block whose stock output has NaN or infinity."""

    def misread_weight(self) -> str | None:
        """The first weight that our key map and diffusers read differently. The inner blocks share their entries."""
        inner = tuple(f"{block}." for block in self._blocks[1:-1])
        names = (name for name in self._theirs.state_dict() if not name.startswith(inner))
        for name in (name.replace(".base_layer.", ".") for name in names):
            if name in self._readers:
                ours, theirs = self.ours.files()[name], self._readers[name]()
                if not torch.equal(ours, theirs) and not theirs.isnan().any():
                    return name
        return None

    @torch.no_grad()
    @torch.backends.cudnn.flags(enabled=True, allow_tf32=False)  # TF32's rounding would exceed the limits of fp32
    def run(self, latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Difference:
        """Fill in `blocks` and `gradients`, and return the difference of the output."""
        device, dtype = self._device, self.ours.compute_dtype
        conditioning = {name: x if name == "text_lengths" else x.to(device) for name, x in conditioning.items()}
        latents, sigma = latents.to(device), sigma.to(device)

        self._wrap(self._theirs, self._run_stock_block)
        self._load_stock("", skip=map(self._theirs.get_submodule, self._blocks))
        exact = {name: x.float() if x.is_floating_point() else x for name, x in conditioning.items()}
        expected = tensors_in(self._stock.velocity(self._theirs, latents, sigma, exact))
        self._theirs.to_empty(device="meta")

        self._wrap(self.ours, self._run_our_block)
        found = tensors_in(self.ours.load_weights(device, blocks=False)(latents, sigma, conditioning))
        self.ours.to_empty(device="meta")
        errors = torch.tensor([relative_error(*pair) for pair in zip(found, expected, strict=True)])
        return Difference("the output layer", errors.max().item(), _EDGE * _FLOOR[dtype])

    def _wrap(self, model: nn.Module, run: Callable[..., Any]) -> None:
        for name in self._blocks:
            block = model.get_submodule(name)
            block.forward = partial(run, name, block, block.forward)

    def _run_stock_block(self, name: str, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self._load_stock(name)
        output, exact = self._call(name, block, forward, args, kwargs)
        dtype, shapes = self.ours.compute_dtype, {x.shape for x in exact.outputs}
        if not all(x.isfinite().all() for x in exact.outputs):
            self.not_finite_in_stock = self.not_finite_in_stock or name
        self._rounding[name] = 0.0, 0.0
        if dtype != torch.float32 or self.ours.base_precision != "bf16":
            # In bf16 the hidden states are bf16 too, while tables such as RoPE's stay exact.
            args, kwargs = tree_map_only(Tensor, lambda x: x.bfloat16() if x.shape in shapes else x, (args, kwargs))
            in_bf16 = torch.autocast(self._device.type, torch.bfloat16)(forward)
            with warnings.catch_warnings(action="ignore"):  # that RMS norms of mixed dtypes run unfused
                self._rounding[name] = self._call(name, block, in_bf16, args, kwargs)[1].errors(exact)
        block.to_empty(device="meta")
        self._expected[name] = _Result([x.to("cpu", dtype) for x in exact.outputs], exact.gradients)
        return tree_map_only(Tensor, lambda x: x.detach().to(dtype).float(), output)

    def _run_our_block(self, name: str, block: nn.Module, forward: Any, /, *args: Any, **kwargs: Any) -> Any:
        self.ours.load_weights(self._device, block)
        output, found = self._call(name, block, forward, args, kwargs)
        block.to_empty(device="meta")
        expected = self._expected.pop(name)
        floor = _FLOOR[self.ours.compute_dtype] * (_EDGE if name == self._blocks[0] else 1)
        multiples = _ROUNDING_MULTIPLES[self.ours.base_precision]
        limits = [floor + times * rounding for times, rounding in zip(multiples, self._rounding[name], strict=True)]
        output_error, gradient_error = found.errors(expected)
        self.blocks.append(Difference(name, output_error, limits[0]))
        if expected.gradients:
            self.gradients.append(Difference(name, gradient_error, limits[1]))
        replacements = iter(expected.outputs)
        return tree_map_only(Tensor, lambda x: next(replacements).to(x), output)

    def _call(self, name: str, block: nn.Module, forward: Any, args: Any, kwargs: Any) -> tuple[Any, _Result]:
        """Run a block, and perhaps its backward pass from a fixed random gradient."""
        trained = {key: p for key, p in block.named_parameters() if "lora_" in key and name in self._with_gradients}
        with torch.set_grad_enabled(bool(trained)):
            output = forward(*args, **kwargs)
        outputs, gradients = tensors_in(output), {}
        if trained:
            reached = [x for x in outputs if x.requires_grad]
            seeds = [torch.randn(x.shape, generator=rng.generator("verify", name)).bfloat16().to(x) for x in reached]
            values = torch.autograd.grad(reached, list(trained.values()), seeds, materialize_grads=True)
            gradients = dict(zip(trained, values, strict=True))
        return output, _Result([x.detach() for x in outputs], gradients)

    def _load_stock(self, part: str, skip: Iterable[nn.Module] = ()) -> None:
        """Load a part of the stock model in fp32, with the LoRA of ours."""
        for owner, module in self._theirs.get_submodule(part).named_modules(set(skip), part):
            for leaf, _ in list(module.named_parameters(recurse=False)):
                name = f"{owner}.{leaf}".lstrip(".").replace(".base_layer.", ".")
                value = self._readers.get(name, self.ours.initial_value(name))()
                setattr(module, leaf, nn.Parameter(value.to(self._device).float(), "lora_" in name))
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                read = self._readers.get(f"{owner}.{leaf}".lstrip("."), buffer.clone)
                setattr(module, leaf, read().to(self._device, buffer.dtype))


def relative_error(found: Tensor, expected: Tensor) -> float:
    """The L2 distance as a share of the expected norm."""
    return _row_errors(found.flatten(), expected.flatten()).item()


def median_error(found: Tensor, expected: Tensor) -> float:
    """The relative error of the median token. Rounding can move a few tokens far; a fault moves them all."""
    return _row_errors(found, expected).median().item()


def _row_errors(found: Tensor, expected: Tensor) -> Tensor:
    found, expected = found.float(), expected.to(found.device).float()
    return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp(min=1e-30)
