"""The base classes of every family's transformer: mixins in front of a diffusers model.

`Transformer` loads, sizes and checkpoints any model that has a list of blocks. `FusedTransformer` adds what the models
with our own forward pass share.
"""

import copy
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache, cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, ClassVar, Self

import torch
from accelerate import init_empty_weights
from diffusers.models.embeddings import Timesteps
from torch import Tensor, nn

from reeltune.common import attention, quant
from reeltune.common.attention.sampled import SampledBackward
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.errors import UserError
from reeltune.common.memory import checkpointing, hooks, planner
from reeltune.common.memory.checkpointing import ActivationSizes, CheckpointPolicy, MemoryMode
from reeltune.common.memory.cuda_graphs import CudaGraphs, GraphMemory, max_tokens
from reeltune.common.models.layers import Adapters
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.models.transformer_files import check_shapes, file_name, open_files
from reeltune.common.weights import weight_files
from reeltune.common.weights.weight_files import KeyMap

if TYPE_CHECKING:
    _Module = nn.Module
else:
    _Module = object  # diffusers' class brings nn.Module, and its __init__ must stay the one that runs

WithFeatures = tuple[Tensor, tuple[Tensor, ...]]
"""What a call with `features=` returns: the velocity, and the chosen blocks' outputs."""

_LORA_PART = re.compile(r"\.(base_layer|lora_).*")


class Transformer(_Module):
    """A diffusion transformer that starts on the meta device, so that each block can load straight into its shard.

    `meta_model` builds it, adapters are added, `configure` says how it computes, and `load_weights` fills it.
    A subclass gives `naming`, `lora_targets`, `block_list` and `forward`.
    """

    naming: ClassVar[KeyMap]
    """How the keys of other weight and LoRA formats map to this model's."""
    lora_targets: ClassVar[tuple[str, ...]]
    """The layers that a LoRA adapts by default."""
    always_adapted: tuple[str, ...] = ()
    """Layers that a LoRA adapts whatever --lora-targets says."""
    fp32_weights: ClassVar[tuple[str, ...]] = ()
    """Frozen weights with one of these as a part of their name stay in fp32."""
    stock_class: ClassVar[type[Stock] | None] = None
    """How stock diffusers runs this model, for --verify."""

    config: Any
    spec: Spec
    component: str
    """Which of the pipeline's transformers this is."""
    attention_backend: attention.Backend
    sampled_backward: SampledBackward
    files: Callable[[], weight_files.Weights]
    """Opens the base weights, downloading them first if need be."""
    initial_values: dict[str, Callable[[], Tensor]]
    """What `set_initial_value` was given, by the parameter's name in a weight file."""
    adapters: Adapters = ()
    """The adapters that act when a call names none."""
    sparsity: float | None = None
    """The sparsity of calls that pass no attention; None is dense. After `use_sparsity`, a recipe may change it."""

    # Set by `configure`.
    compute_dtype: torch.dtype = torch.float32
    sequence: SequenceGroup = SequenceGroup()
    base_precision: quant.Precision = "bf16"
    _quant_scratch: float = 0.0
    # Set by `set_activation_budget` and `use_cuda_graphs`.
    activation_budget: int | None = 0
    memory_mode: MemoryMode = "keep"
    cuda_graphs: CudaGraphs | None = None

    _rounding_seeds: quant.RoundingSeeds
    _own_parameters: frozenset[str]
    _files_checked: bool = False

    @classmethod
    def meta_model(
        cls,
        spec: Spec,
        component: str = "transformer",
        backend: attention.Backend = "auto",
        files: Callable[[], weight_files.Weights] | None = None,
    ) -> Self:
        """The frozen architecture, without weights. `files` opens other weights than those that `spec` names."""
        model = cls.build_architecture(spec)
        model.spec, model.component, model.attention_backend = spec, component, backend
        model.files = files or cache(partial(open_files, spec, component, cls.naming))
        model.initial_values, model._rounding_seeds = {}, quant.RoundingSeeds()
        model.sampled_backward = SampledBackward()
        model.patch_architecture()
        model._own_parameters = frozenset(name for name, _ in model.named_parameters())
        return model.requires_grad_(False)

    def meta_copy(self) -> Self:
        """A copy of a model that has no weights yet. Both will load the same values."""
        shared = (self.spec, self.initial_values, self.files)
        return copy.deepcopy(self, {id(value): value for value in shared})

    @classmethod
    def build_architecture(cls, spec: Spec) -> Self:
        """diffusers' model with its parameters on the meta device. Buffers, such as position tables, are real."""
        with init_empty_weights(include_buffers=False):
            return cls.from_config(dict(spec.config))  # type: ignore[attr-defined]

    def patch_architecture(self) -> None:
        """Change the model that diffusers built: swap its blocks' classes, or add layers."""

    def block_list(self) -> list[Any]:
        """The blocks in running order. A block's weights are on the device only during its own `forward`."""
        raise NotImplementedError

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        *,
        features: Sequence[int] | None = None,
    ) -> Any:
        """The fp32 velocity of whole clips [batch, channels, frames, height, width] at noise level `sigma`.

        With `features`, indices into `block_list`, the result is the velocity and a tuple of those blocks' outputs.
        Each is fp32 [batch, tokens, hidden_size], over the whole clip in (frame, height, width) order, with gradients.
        """
        raise NotImplementedError

    @property
    def hidden_size(self) -> int:
        """The width of the blocks' outputs."""
        return self.activation_sizes(self.block_list()[0]).width

    def check_features(self, features: Any) -> tuple[int, ...]:
        """The block indices that a call's `features=` asks for, or an error if they are not that."""
        if features is None:
            return ()
        count = len(self.block_list())
        valid = isinstance(features, Sequence) and all(isinstance(i, Integral) and i in range(count) for i in features)
        if not valid:
            raise UserError(
                f"features={features!r} does not name blocks of this model, which has {count}. Pass a tuple of block "
                f"indices from 0 to {count - 1}, such as ({count // 2},)."
            )
        return tuple(map(int, features))

    def gather_features(self, outputs: Iterable[Tensor], tokens: int) -> tuple[Tensor, ...]:
        """fp32 copies of blocks' outputs, gathered from all ranks of the sequence group and cut to `tokens`."""
        return tuple(self.sequence.gather(x, 1, tokens).to(torch.float32, copy=True) for x in outputs)

    def configure(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        sequence: SequenceGroup | None = None,
        base_precision: quant.Precision = "bf16",
        master_weights: bool = False,
    ) -> Self:
        """Say how the model computes, before its weights load. `sequence` is the ranks that share a clip's tokens."""
        self.compute_dtype, self.sequence = dtype, sequence or SequenceGroup()
        self.use_precision(base_precision, device, master_weights)
        return self

    def use_precision(self, precision: quant.Precision, device: torch.device, masters: bool = False) -> None:
        """Quantise the blocks' linear layers for `device`. With `masters` they keep master weights, and can train."""
        if precision == self.base_precision:
            return
        blocks = self.block_list()
        if self.base_precision != "bf16" or not next(blocks[0].parameters()).is_meta:
            raise RuntimeError("A model is quantised once, before its weights load.")
        quant.convert(blocks, precision, masters, device, self._rounding_seeds)
        self.base_precision, self._quant_scratch = precision, quant.scratch_share(precision, masters)

    def seed_rounding(self, seed: int, *key: int | str) -> None:
        """Seed the stochastic rounding of NVFP4 gradients for the next backward pass."""
        self._rounding_seeds.start(seed, *key)

    def use_sparsity(self, sparsity: float | None) -> None:
        """Choose sparse attention, or with None dense, before any weights load."""
        if sparsity is not None:
            raise UserError("Only Wan models have sparse attention. Leave out --sparsity.")

    def dense(self, device: torch.device) -> attention.Dense:
        """The dense attention kernel that the model uses on `device`."""
        return attention.Dense()

    def draw_tiles(self, batch: int, grid: attention.Grid, device: torch.device) -> Tensor | None:
        """A pass's draws for `sampled_backward.attention`, for this rank's heads. None if its backward is exact."""
        shape = batch, len(self.block_list()), self.config.num_attention_heads, self.config.attention_head_dim
        draws = self.sampled_backward.draw(shape, grid, self.compute_dtype, device)
        return None if draws is None else self.sequence.split(draws, 2)

    def set_default_adapters(self, names: Iterable[str]) -> None:
        """Choose the adapters that act in calls that name none."""
        self.adapters = tuple(names)

    def add_optional_layers(self, names: Iterable[str]) -> None:
        """Add any optional layers that a file with these keys has weights for."""

    def set_initial_value(self, name: str, make: Callable[[], Tensor]) -> None:
        """Have the parameter `name` load from `make()` instead of from the model's files."""
        self.initial_values[file_name(name)] = make

    def initial_value(self, name: str) -> Callable[[], Tensor]:
        """A function that gives the value with which the parameter `name` loads."""
        name, files = file_name(name), self.files
        return self.initial_values.get(name, lambda: files()[name])

    def attached_parameters(self) -> list[str]:
        """The parameters that were attached from outside: not the architecture's, and without an initial value."""
        known = self._own_parameters | self.initial_values.keys()
        return [name for name in quant.file_shapes(self) if file_name(hooks.unwrapped_name(name)) not in known]

    def stored_dtype(self, name: str, parameter: nn.Parameter) -> torch.dtype:
        """The dtype in which a parameter is held: at least fp32 if it trains, and otherwise the compute dtype."""
        if quant.is_stored(name, parameter):
            return parameter.dtype
        exact = parameter.requires_grad or not set(name.split(".")).isdisjoint(self.fp32_weights)
        return torch.promote_types(self.compute_dtype, torch.float32) if exact else self.compute_dtype

    def load_weights(self, device: torch.device | str, part: nn.Module | None = None, blocks: bool = True) -> Self:
        """Fill the meta parameters of `part`, or of the whole model, or without `blocks` of the rest of it."""
        self.check_files()
        part = self if part is None else part
        prefix = next(name for name, module in self.named_modules() if module is part)
        for owner, module in part.named_modules(set() if blocks else set(self.block_list()), prefix):
            if isinstance(module, quant.Linear) and module.stored and module.weight.is_meta:
                module.load(self.initial_value(f"{owner}.weight")(), self.compute_dtype, device)
            for leaf, parameter in list(module.named_parameters(recurse=False)):
                if parameter.is_meta:
                    name = f"{owner}.{leaf}".lstrip(".")
                    value = self.initial_value(name)().to(device, copy=True).to(self.stored_dtype(name, parameter))
                    setattr(module, leaf, nn.Parameter(value, parameter.requires_grad))
            for leaf, buffer in list(module.named_buffers(recurse=False)):
                name = f"{owner}.{leaf}".lstrip(".")
                value = self.files()[name] if name in self.files().shapes else buffer
                setattr(module, leaf, value.to(device, buffer.dtype, copy=True))
        return self

    def check_files(self) -> None:
        """Compare the files' headers with the architecture: no weight may be missing, extra or of another shape."""
        if not self._files_checked:  # blocks that are already sharded would no longer show their shapes
            check_shapes(self)
            self._files_checked = True

    def count_tokens(self, latent_shape: tuple[int, ...]) -> int:
        """The tokens that latents [..., channels, frames, height, width] become, by the config's patch size."""
        patch = self.config.get("patch_size") or 1
        if isinstance(patch, int):
            patch = self.config.get("patch_size_t") or 1, patch, patch
        return -(-math.prod(latent_shape) // (self.spec.latent_channels * math.prod(patch)))

    def activation_sizes(self, block: Any) -> ActivationSizes:
        """The activation memory of one block. By default it is estimated from the block's linear layers."""
        return checkpointing.estimate_sizes(block)

    def estimate_memory(
        self, latent_shape: tuple[int, ...], state: int = 0, takes_turns: bool = False
    ) -> planner.Estimate:
        """What the model needs of one device, for a batch of this shape and with `state` bytes of optimizer state."""
        sizes = {p: p.numel() * self.stored_dtype(name, p).itemsize for name, p in self.named_parameters()}
        streamable = [sum(sizes[p] for p in block.parameters() if not p.requires_grad) for block in self.block_list()]
        local_tokens = -(-self.count_tokens(latent_shape) // self.sequence.size)
        return planner.Estimate(
            fixed=sum(sizes.values()) - sum(streamable) + state,
            streamable=streamable,
            block_activations=self._block_activations(),
            token_bytes=local_tokens * self.compute_dtype.itemsize,
            trains=state > 0,
            takes_turns=takes_turns,
        )

    def set_activation_budget(self, budget: int | None, mode: MemoryMode = "keep") -> None:
        """Let a forward and backward pass hold `budget` bytes of activations: 0 is the least, and None all of them.

        `mode` says what else a pass may do when even the least exceeds the budget.
        """
        self.activation_budget, self.memory_mode = budget, mode

    @contextmanager
    def reserving(self, nbytes: int) -> Iterator[None]:
        """Take `nbytes`, such as a KV cache's, out of the activation budget of the passes in the `with` block."""
        budget = self.activation_budget
        self.activation_budget = None if budget is None else max(0, budget - nbytes)
        try:
            yield
        finally:
            self.activation_budget = budget

    def checkpoint_policies(self, tokens: int, features: Sequence[int] = ()) -> list[CheckpointPolicy]:
        """Each block's policy for a pass with `tokens` on this rank. Outputs that a caller can see stay readable."""
        sizes, token_bytes = self._block_activations(), tokens * self.compute_dtype.itemsize
        budget = self.activation_budget
        if self.cuda_graphs and budget is not None:
            budget = self.cuda_graphs.activation_budget(budget)
        policies = checkpointing.choose_policies(sizes, token_bytes, budget, self.memory_mode)
        if not any(policy.offloaded for policy in policies):
            return policies
        hooked = [index for index, block in enumerate(self.block_list()) if hooks.has_user_hook(block)]
        visible = {*hooked, *(index + 1 for index in (*hooked, *features))}  # an output is the next block's input
        return [policy._replace(keep_input=index in visible) for index, policy in enumerate(policies)]

    def use_cuda_graphs(self, latent_shape: tuple[int, ...], budget: int | GraphMemory) -> bool:
        """Run small batches as CUDA graphs, within `budget` bytes. Returns whether a batch of this shape is one."""
        return False

    def _block_activations(self) -> list[ActivationSizes]:
        """The blocks' sizes, with room for the rounded copies that quantised layers make."""
        sizes = [self.activation_sizes(block) for block in self.block_list()]
        return [replace(size, scratch=round(size.scratch * (1 + self._quant_scratch))) for size in sizes]


class FusedTransformer(Transformer):
    """A transformer with our own forward pass, which hands its layers' weights to fused kernels.

    So the blocks are called, but the layers are not. Each block states its `activation_sizes`.
    """

    supports_cuda_graphs: ClassVar[bool] = False
    """Whether `forward` runs the blocks through `cuda_graphs`."""
    _stock_modules: frozenset[str]

    @classmethod
    def build_architecture(cls, spec: Spec) -> Self:
        with torch.device("meta"):
            model = cls.from_config(dict(spec.config))  # type: ignore[attr-defined]
        for module in model.modules():
            for name, _ in list(module.named_buffers(recurse=False)):
                delattr(module, name)  # position tables, which a backend would cast; our forwards compute their own
        model._stock_modules = frozenset(n for n, m in model.named_modules() if n and not isinstance(m, Timesteps))
        return model

    def dense(self, device: torch.device) -> attention.Dense:
        return attention.choose(self.attention_backend, self.config.attention_head_dim, self.compute_dtype, device)

    def activation_sizes(self, block: Any) -> ActivationSizes:
        return block.activation_sizes

    def use_cuda_graphs(self, latent_shape: tuple[int, ...], budget: int | GraphMemory) -> bool:
        blocks, sizes, itemsize = self.block_list(), self._block_activations(), self.compute_dtype.itemsize
        whole_on_one_gpu = next(blocks[0].parameters()).is_cuda and self.sequence.size == 1
        if not (self.supports_cuda_graphs and whole_on_one_gpu) or self.base_precision == "nvfp4":
            return False  # a graph would repeat NVFP4's rounding seeds, which come from the host
        memory = GraphMemory(budget) if isinstance(budget, int) else budget
        room = memory.pass_budget(sum(p.nbytes for p in self.parameters() if p.requires_grad))
        least, whole = (checkpointing.peak(sizes, checkpointing.choose_policies(sizes, 1, b)).device for b in (0, None))
        weights = min(sum(p.numel() for p in block.parameters()) for block in blocks)
        tokens = max_tokens(weights, itemsize * least, itemsize * whole, room)
        self.cuda_graphs = CudaGraphs(blocks, tokens, memory, room)
        return self.count_tokens(latent_shape) <= tokens

    def check_hooks(self) -> None:
        """Refuse a hook on a layer that the forward pass never calls, where it would silently do nothing."""
        if hooked := self._uncalled_layers.user_hooked():
            raise UserError(
                f"The hook on {hooked[0]} would never run: the fused forward pass reads that layer's weights without "
                "calling it. For hidden states, use `velocity, features = model(..., features=(0, 1))`, or hook a "
                "whole block."
            )

    @cached_property
    def _uncalled_layers(self) -> hooks.HookFinder:
        """diffusers' own modules with their LoRA layers, but for the blocks and the sinusoidal embeddings."""
        blocks = set(self.block_list())
        named = ((hooks.unwrapped_name(name), module) for name, module in self.named_modules())
        modules = [(name, module) for name, module in named if _LORA_PART.sub("", name) in self._stock_modules]
        called = {name for name, module in modules if module in blocks}
        return hooks.HookFinder((name, module) for name, module in modules if name not in called)
