"""What every family's transformer offers to the rest of the project, on top of its diffusers class."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import cache, partial
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from torch import Tensor, nn

from reeltune.common import attention, quant
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.errors import UserError
from reeltune.common.memory import activations, checkpointing, cuda_graphs, planner
from reeltune.common.models.layers import Adapters
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.weights import hub, weight_files
from reeltune.common.weights.key_maps import Naming

if TYPE_CHECKING:
    _Module = nn.Module
else:
    _Module = object  # diffusers' class brings nn.Module, and its __init__ must stay the one that runs


class Transformer(_Module):
    """Built without weights, so that mistakes surface early and each block can load straight into its shard."""

    naming: ClassVar[Naming]
    lora_targets: ClassVar[tuple[str, ...]]
    """The layers that a LoRA adapts by default."""
    always_adapted: tuple[str, ...] = ()
    """Layers that a LoRA adapts whatever --lora-targets says."""
    fp32_weights: ClassVar[tuple[str, ...]] = ()
    """Frozen weights with one of these as a part of their name stay in fp32."""
    replayable: ClassVar[bool] = False
    """Whether the forward pass goes through `replays`."""

    config: Any
    spec: Spec
    component: str
    """Which of the pipeline's transformers this is."""
    backend: attention.Backend
    compute_dtype: torch.dtype
    sequence: SequenceGroup
    activation_budget: int | None
    """Bytes that one forward and backward pass may hold; 0 keeps the least, None everything."""
    rung: activations.MemoryMode = "keep"
    """What else a pass may do when even the least exceeds that budget."""
    replays: cuda_graphs.CudaGraphs | None = None
    sparsity: float | None = None
    """Of calls that name no attention; None is dense. After `use_sparsity` it may be set at any time."""
    base_precision: quant.Precision = "bf16"
    _rounded_share: float = 0.0
    draws: quant.Draws
    """Keys the stochastic rounding of NVFP4 gradients."""
    adapters: Adapters
    """The adapters that act when a call names none."""
    files: Callable[[], weight_files.Weights]
    """Opens the base weights, downloading them first if need be."""
    fresh: dict[str, Callable[[], Tensor]]
    """First values that do not come straight from the model's files, such as adapters', by name in a file."""

    @classmethod
    def meta_model(cls, spec: Spec, component: str = "transformer", backend: attention.Backend = "auto") -> Self:
        """The frozen architecture on the meta device."""
        with torch.device("meta"):
            model = cls.from_config(dict(spec.config))  # type: ignore[attr-defined]
        model.spec, model.component, model.backend = spec, component, backend
        model.compute_dtype, model.sequence, model.activation_budget = torch.float32, SequenceGroup(), 0
        model.adapters, model.fresh, model.draws = (), {}, quant.Draws()
        model.files = cache(partial(_open, spec, component, cls.naming))
        model.adopt()
        for module in model.modules():
            for name, _ in list(module.named_buffers(recurse=False)):
                delattr(module, name)  # position tables, which a backend would cast; our forwards compute their own
        return model.requires_grad_(False)

    def adopt(self) -> None:
        """Turn the diffusers blocks into ours."""
        raise NotImplementedError

    def make_room(self, names: Iterable[str]) -> None:
        """Add any optional layers that a file with these keys has weights for."""

    def use_sparsity(self, sparsity: float | None) -> None:
        """Choose sparse attention, or with None dense, before any weights load."""
        if sparsity is not None:
            raise UserError("Only Wan models have sparse attention. Leave out --sparsity.")

    def use_precision(self, precision: quant.Precision, device: torch.device, masters: bool = False) -> None:
        """Quantise the blocks' linear layers for `device`: after all adapters are added, before any weights load."""
        if precision != self.base_precision:
            assert self.base_precision == "bf16", "a model is quantised once"
            quant.convert(self.block_list(), precision, masters, device, self.draws)
            self.base_precision, self._rounded_share = precision, quant.scratch_share(precision, masters)

    def use_cuda_graphs(self, latent_shape: tuple[int, ...], budget: int) -> bool:
        """Replay the blocks as CUDA graphs, if batches up to this shape gain by it and `budget` bytes suffice.

        Only for loaded weights that stay whole on one GPU.
        """
        weights = list(self.block_list()[0].parameters())
        if not (self.replayable and weights[0].is_cuda and self.base_precision == "bf16" and self.sequence.size == 1):
            return False
        demand = self.estimate_memory(latent_shape)
        tokens = demand.token_bytes // self.compute_dtype.itemsize
        kept = demand.token_bytes * sum(block.whole for block in demand.block_activations)
        gradients = sum(p.nbytes for p in self.parameters() if p.requires_grad)
        if cuda_graphs.worthwhile(tokens, sum(p.numel() for p in weights), kept, gradients, budget):
            self.replays = cuda_graphs.CudaGraphs(self.block_list(), tokens)
        return self.replays is not None

    def block_list(self) -> list[Any]:
        """The blocks in running order. Each has `activation_sizes`, and reads its weights only in its own forward."""
        raise NotImplementedError

    def forward(
        self, latents: Tensor, sigma: Tensor, conditioning: Tensors, adapters: Adapters | None = None
    ) -> Tensor:
        """The fp32 velocity of whole clips [batch, channels, frames, height, width] at noise level `sigma`."""
        raise NotImplementedError

    def dense(self, device: torch.device) -> attention.Dense:
        """The dense attention kernel that runs on `device`."""
        return attention.choose(self.backend, self.config.attention_head_dim, self.compute_dtype, device)

    def block_activations(self) -> list[checkpointing.ActivationSizes]:
        """The blocks' own, with room for the rounded copies that quantised layers make."""
        own = [block.activation_sizes for block in self.block_list()]
        return [replace(f, scratch=round(f.scratch * (1 + self._rounded_share))) for f in own]

    def keeps(self, tokens: int) -> list[checkpointing.CheckpointPolicy]:
        """What each block keeps for its backward pass, with this many tokens in this rank's batch."""
        return activations.plan(
            self.block_activations(), tokens * self.compute_dtype.itemsize, self.activation_budget, self.rung
        )

    def estimate_memory(
        self, latent_shape: tuple[int, ...], state: int = 0, takes_turns: bool = False
    ) -> planner.Estimate:
        """What the model asks of one device's memory, for a batch of this shape and with `state` bytes of optimizer."""
        sizes = {p: p.numel() * self.stored_dtype(name, p).itemsize for name, p in self.named_parameters()}
        movable = [sum(sizes[p] for p in unit.parameters() if not p.requires_grad) for unit in self.block_list()]
        patch = self.spec.size_multiple // self.spec.spatial_scale
        tokens = math.prod(latent_shape) // self.spec.latent_channels // patch**2
        token_bytes = -(-tokens // self.sequence.size) * self.compute_dtype.itemsize
        fixed = sum(sizes.values()) - sum(movable) + state
        return planner.Estimate(fixed, movable, self.block_activations(), token_bytes, state > 0, takes_turns)

    def stored_dtype(self, name: str, parameter: nn.Parameter) -> torch.dtype:
        if quant.is_stored(name, parameter):
            return parameter.dtype
        exact = parameter.requires_grad or not set(name.split(".")).isdisjoint(self.fp32_weights)
        return torch.promote_types(self.compute_dtype, torch.float32) if exact else self.compute_dtype

    def load_weights(self, device: torch.device | str, part: nn.Module | None = None) -> Self:
        """Fill the parameters of `part`, or of the whole model, that are still on the meta device."""
        self.check_files()
        prefix = next(name for name, module in self.named_modules() if module is (part or self))
        for owner, module in (part or self).named_modules(prefix=prefix):
            if isinstance(module, quant.Linear) and module.stored and module.weight.is_meta:
                module.load(self.first_value(f"{owner}.weight")(), self.compute_dtype, device)
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    name = f"{owner}.{leaf}".lstrip(".")
                    value = self.first_value(name)().to(device, copy=True).to(self.stored_dtype(name, parameter))
                    setattr(module, leaf, nn.Parameter(value, parameter.requires_grad))
        return self

    def first_value(self, name: str) -> Callable[[], Tensor]:
        """What a parameter will be loaded with."""
        name, files = _file_name(name), self.files
        return self.fresh.get(name, lambda: files()[name])

    def check_files(self) -> None:
        """Compare the files' headers with the architecture: nothing may be missing, extra or misshapen."""
        if self.__dict__.get("_checked"):  # blocks that are already sharded would no longer show their shapes
            return
        found = self.files().shapes
        wanted = {_file_name(name): shape for name, shape in quant.file_shapes(self).items()}
        faults = [f"{name} is missing" for name in wanted if name not in found and name not in self.fresh]
        faults += [f"{name} has no place in the model" for name in found if name not in wanted]
        faults += [f"{n} is {found[n]}, not {s}" for n, s in wanted.items() if found.get(n, s) != s]
        if faults:
            more = f" (and {len(faults) - 3} more)" if len(faults) > 3 else ""
            raise UserError(
                f"The weights in {self.spec.transformers[self.component]} do not fit the model's config: "
                f"{'; '.join(faults[:3])}{more}. Check --model, or download it again."
            )
        self.__dict__["_checked"] = True


def _open(spec: Spec, component: str, naming: Naming) -> weight_files.Weights:
    path = spec.transformers[component]
    if path.parent == spec.folder and not path.is_file():
        hub.fetch(spec, path.name)
    return weight_files.open_weights(path, naming)


def _file_name(name: str) -> str:
    """A parameter's name without peft's wrapper."""
    return name.replace(".base_layer.", ".")
