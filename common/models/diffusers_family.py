"""A model family around a stock diffusers transformer. recipes/examples/ltx_video.py shows one.

The transformer keeps diffusers' forward pass and parameter names. From the list of its blocks it gets LoRA,
activation checkpointing, offloading, weight streaming and sharding. It has no fused kernels, sequence parallelism,
quantisation or sparse attention.
"""

import hashlib
import importlib
import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, field
from functools import cache, partial
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn

from reeltune.common import quant, schedulers
from reeltune.common.attention.dense import safe_kernels
from reeltune.common.attention.sparse import SparseConfig
from reeltune.common.distributed.sequence import SequenceGroup
from reeltune.common.errors import UserError
from reeltune.common.memory import checkpointing, devices
from reeltune.common.models import lora
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.layers import Adapters
from reeltune.common.models.pipeline import BaseSampler, BaseVae, check_embeddings, guided_velocity
from reeltune.common.models.spec import Spec, Tensors
from reeltune.common.models.stock import Stock
from reeltune.common.models.transformer import Transformer
from reeltune.common.models.user_code import Source
from reeltune.common.weights import hub
from reeltune.common.weights.weight_files import KeyMap


@dataclass(frozen=True, kw_only=True)
class ModelInfo:
    """The fields of `Spec` that a family supplies: the latent geometry, and the defaults for clips and sampling."""

    latent_channels: int
    spatial_scale: int
    temporal_scale: int
    size_multiple: int
    fps: int
    height: int
    width: int
    frames: int
    sample_steps: int
    guidance: float


class DiffusersFamily(ABC):
    """Base class of a text-to-video flow-matching family. It implements `families.Family`.

    A subclass names the transformer and its blocks, and says how to call it, encode and decode. It stands at the top
    level of its file and takes no arguments, so that generate.py can make it again.
    """

    transformer_class: ClassVar[Any]
    """The diffusers class."""
    blocks: ClassVar[tuple[str, ...]] = ("transformer_blocks",)
    """The transformer's `ModuleList`s of blocks, in running order. Only a block may read its own weights."""
    lora_targets: ClassVar[tuple[str, ...]] = ("to_q", "to_k", "to_v", "to_out.0")
    """The default of --lora-targets."""
    text_components: ClassVar[tuple[str, ...]] = ("tokenizer", "text_encoder")
    """The pipeline's components that `encode_text` gets."""
    cache_version: ClassVar[int] = 1
    """Editing `encode_text` or `encode_video` renews the cache. Raise this after changing what they call."""

    @abstractmethod
    def describe(self, config: Mapping[str, Any], vae: Any) -> ModelInfo:
        """Describe the model, from the transformer's config and the VAE on the meta device."""

    @abstractmethod
    def velocity(
        self, transformer: Callable[..., Any], spec: Spec, latents: Tensor, sigma: Tensor, conditioning: Tensors
    ) -> Tensor:
        """Call the stock `transformer` once, and return noise minus clean latents, shaped like `latents`.

        `latents` is [batch, channels, frames, height, width], and `sigma` is fp32 [batch], from 0 (clean) to 1.
        `conditioning` is what `encode_text` returned, as a batch.
        """

    @abstractmethod
    def encode_text(self, components: Mapping[str, Any], captions: list[str], device: torch.device) -> list[Tensors]:
        """Encode each caption with the `text_components`. `spec.Encoder.text` has the rule for the shapes."""

    @abstractmethod
    def encode_video(self, vae: Any, pixels: Tensor) -> Tensor:
        """Encode [batch, 3, frames, height, width] in [-1, 1] to the latents that the transformer takes."""

    @abstractmethod
    def decode_video(self, vae: Any, latents: Tensor) -> Tensor:
        """The inverse of `encode_video`."""

    def set_timesteps(self, scheduler: Any, steps: int, latent_shape: Sequence[int]) -> None:
        """Prepare the pipeline's scheduler for one sample."""
        scheduler.set_timesteps(steps)

    def component_class(self, spec: hub.Located, component: str) -> Any:
        """The class that model_index.json names for a component."""
        library, name = hub.read_json(spec.folder / "model_index.json").get(component) or ("", "")
        if library not in ("diffusers", "transformers"):
            raise UserError(
                f"{spec.folder / 'model_index.json'} names no diffusers or transformers class for `{component}`. "
                f"Check --model, or override `component_class` in {type(self).__name__}."
            )
        return getattr(importlib.import_module(library), name)

    def read_spec(self, model: str | None, base_model: str | None = None, start_image: bool = False) -> Spec:
        """Describe the pipeline that --model names, a diffusers folder or a Hub id, from its configs alone."""
        name, class_name = type(self).__name__, self.transformer_class.__name__
        if model is None:
            raise UserError(f"{name} has no default model. Pass a diffusers folder or a Hub id as --model.")
        if base_model:
            raise UserError(f"{name} reads whole diffusers pipelines only. Leave out --base-model.")
        if start_image:
            raise UserError(f"{name} is a text-to-video family and takes no start image. Leave it out.")
        pipeline = hub.locate(model, None)
        transformers = pipeline.transformers(class_name)
        if list(transformers) != ["transformer"]:
            raise UserError(
                f"--model {model} is a {pipeline.model_index.get('_class_name')}, and {name} needs a pipeline with "
                f"one {class_name}. Pick another model."
            )
        config = hub.read_config(pipeline, "transformer")
        with torch.device("meta"):
            vae = self.component_class(pipeline, "vae").from_config(hub.read_config(pipeline, "vae"))
        shift = hub.read_json(pipeline.folder / "scheduler" / "scheduler_config.json").get("shift", 1.0)
        settings = {"shift": shift, "defaults": {}, **asdict(self.describe(config, vae))}
        return Spec(
            family=name,
            source=Source.of_class(type(self)),
            folder=pipeline.folder,
            hub_id=pipeline.hub_id,
            config=config,
            transformers=transformers,
            identity=pipeline.hub_id or hub.fingerprint(*transformers.values()),
            needs_image=False,
            **settings | hub.read_hints(pipeline.folder),
        )

    def build(self, spec: Spec, cfg: ModelConfig, component: str = "transformer") -> "DiffusersTransformer":
        """Build the transformer on the meta device, with the LoRA that `cfg` asks for."""
        if cfg.attention not in ("auto", "sdpa"):
            raise _unsupported(spec, f"--attention {cfg.attention}")
        if cfg.base_precision != "bf16":
            raise _unsupported(spec, f"--base-precision {cfg.base_precision}")
        members = {
            "family": self,
            "lora_targets": self.lora_targets,
            "fp32_weights": tuple(self.transformer_class._keep_in_fp32_modules or ()),
        }
        model_class: Any = type(
            self.transformer_class.__name__, (DiffusersTransformer, self.transformer_class), members
        )
        model = model_class.meta_model(spec, component, cfg.attention).eval()  # dropout would not follow --seed
        if isinstance(cfg, SparseConfig):
            model.use_sparsity(cfg.sparsity)
        return lora.make_trainable(model, cfg)

    def Encoder(self, spec: Spec) -> "_Encoder":
        """Make the encoder that `data.prepare` takes."""
        return _Encoder(self, spec)

    def Sampler(self, spec: Spec, dit: nn.Module) -> BaseSampler:
        """Make a sampler that runs the pipeline's scheduler with classifier-free guidance."""
        return _Sampler(self, spec, dit)


@dataclass
class _ForwardState:
    """What the transformer tells its blocks in one forward pass, since the stock code between them passes nothing."""

    policies: Sequence[checkpointing.CheckpointPolicy] = ()
    outputs: dict[int, Any] = field(default_factory=dict)
    """By index, the outputs of the blocks whose features are wanted."""


class _Stock(Stock):
    """For --verify: the family's own call of the unchanged transformer. Its encoders have no second version."""

    def velocity(self, transformer: Callable[..., Any], latents: Tensor, sigma: Tensor, conditioning: Tensors) -> Any:
        return self.model.family.velocity(transformer, self.spec, latents, sigma, conditioning)


class DiffusersTransformer(Transformer):
    """A mixin that gives a stock diffusers transformer the interface of `Transformer`."""

    family: ClassVar[DiffusersFamily]
    naming = KeyMap({})
    stock_class = _Stock

    def patch_architecture(self) -> None:
        """Put activation checkpointing around each block's own forward."""
        self._forward_state = _ForwardState()
        for index, block in enumerate(self.block_list()):
            block.__class__ = _with_checkpointing(block.__class__)
            block.forward_state, block.block_index = self._forward_state, index

    def block_list(self) -> list[Any]:
        """The blocks in running order."""
        lists = {name: module for name, module in self.named_modules() if isinstance(module, nn.ModuleList)}
        if unknown := [name for name in self.family.blocks if name not in lists]:
            outermost = [name for name in lists if "." not in name]
            raise UserError(
                f"{self.spec.family}.blocks names `{unknown[0]}`, which is no list of blocks in "
                f"{type(self).__name__}. It has: {', '.join(outermost)}."
            )
        return [block for name in self.family.blocks for block in lists[name]]

    def configure(
        self,
        device: torch.device,
        dtype: torch.dtype,
        *,
        sequence: SequenceGroup | None = None,
        base_precision: quant.Precision = "bf16",
        master_weights: bool = False,
    ) -> Self:
        """Set the compute dtype, and refuse what needs a forward pass of our own."""
        if sequence is not None and sequence.size > 1:
            raise _unsupported(self.spec, f"--sp-size {sequence.size}")
        if base_precision != "bf16":
            raise _unsupported(self.spec, f"--base-precision {base_precision}")
        return super().configure(device, dtype, sequence=sequence)

    def forward(
        self,
        latents: Tensor,
        sigma: Tensor,
        conditioning: Tensors,
        adapters: Adapters | None = None,
        *,
        features: Sequence[int] | None = None,
    ) -> Any:
        """The fp32 velocity at `sigma` [batch]; with `features`, also those blocks' outputs."""
        if adapters is not None and tuple(adapters) != self.adapters:
            raise UserError(f"{self.spec.family} runs all of its LoRA adapters in every pass. Leave out `adapters`.")
        wanted = self.check_features(features)
        state, dtype, tokens = self._forward_state, self.compute_dtype, self.count_tokens(latents.shape)
        state.policies, state.outputs = self.checkpoint_policies(tokens), dict.fromkeys(wanted)
        conditioning = {name: x.to(dtype) if x.is_floating_point() else x for name, x in conditioning.items()}
        stock_forward = partial(self.family.transformer_class.forward, self)
        # Trained weights are fp32. Autocast's cache would hold a bf16 copy of them all until the pass ends.
        with torch.autocast(latents.device.type, torch.bfloat16, dtype == torch.bfloat16, cache_enabled=False):
            velocity = self.family.velocity(stock_forward, self.spec, latents.to(dtype), sigma.float(), conditioning)
        outputs, state.outputs = state.outputs, {}
        if velocity.shape != latents.shape:
            raise UserError(
                f"{self.spec.family}.velocity returned {list(velocity.shape)}; it must be shaped like the latents, "
                f"{list(latents.shape)}."
            )
        velocity = velocity.to(torch.float32, copy=True)  # FSDP's hook on the result must not sit on a view
        if features is None:
            return velocity
        shape = len(latents), tokens // len(latents)
        if not all(isinstance(output, Tensor) and output.shape[:2] == shape for output in outputs.values()):
            raise UserError(f"{self.spec.family} has no `features`: its blocks do not return just the clip's tokens.")
        return velocity, self.gather_features((outputs[index] for index in wanted), shape[1])


@cache
def _with_checkpointing(block_class: Any) -> type:
    """A subclass of a stock block. It checkpoints inside `forward`, so that streaming and FSDP hooks stay outside."""

    signature = inspect.signature(block_class.forward)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Pass keyword arguments by position, since ZeRO-3's hooks see no others."""
        bound = signature.bind(self, *args, **kwargs)
        return block_class.__call__(*bound.args, **bound.kwargs)

    def guarded(self: Any, *args: Any, **kwargs: Any) -> Any:
        """Avoid cuDNN if the keys of any sequence, or of the first two joined, would give it a NaN gradient."""
        lengths = [x.shape[1] for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.ndim == 3]
        with ExitStack() as stack:
            for keys in (*lengths, sum(lengths[:2])):
                stack.enter_context(safe_kernels(keys))
            return block_class.forward(self, *args, **kwargs)

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        state, index = self.forward_state, self.block_index
        output = checkpointing.checkpoint_block(partial(guarded, self), state.policies[index], *args, **kwargs)
        if index in state.outputs:
            state.outputs[index] = output
        return output

    return type(block_class.__name__, (block_class,), {"__call__": call, "forward": forward})


class _Vae(BaseVae):
    """The pipeline's VAE in fp32, through a family's `encode_video` and `decode_video`."""

    def __init__(self, family: DiffusersFamily, spec: Spec, device: torch.device) -> None:
        super().__init__(family.component_class(spec, "vae"), spec, device)
        self._family = family

    def encode_pixels(self, pixels: Tensor) -> Tensor:
        return self._family.encode_video(self.model, pixels)

    def decode_latents(self, latents: Tensor) -> Tensor:
        return self._family.decode_video(self.model, latents)


class _Encoder:
    """Implements `spec.Encoder` with a family's `encode_text` and `encode_video`."""

    required_media: tuple[str, ...] = ()
    optional_media: tuple[str, ...] = ()

    def __init__(self, family: DiffusersFamily, spec: Spec) -> None:
        self._family, self.spec = family, spec
        self.text_identity = self._identity(family.encode_text, *family.text_components)
        self.video_identity = self._identity(family.encode_video, "vae")

    @contextmanager
    def text(self, device: torch.device) -> Iterator[Callable[[list[str]], list[Tensors]]]:
        dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
        components = {}
        with ExitStack() as stack:
            for name in self._family.text_components:
                if name.startswith("tokenizer"):
                    components[name] = hub.load_tokenizer(self.spec, name)
                    continue
                model_class = self._family.component_class(self.spec, name)
                components[name] = model = hub.load_component(model_class, self.spec, name, dtype)
                if name.startswith("text_encoder"):
                    check_embeddings(model.get_input_embeddings().weight, self.spec.folder / name)
                stack.enter_context(devices.freeing(model))
                devices.place_encoder(model, device)

            @torch.no_grad()
            def encode(captions: list[str]) -> list[Tensors]:
                encoded = self._family.encode_text(components, captions, device)
                return [{name: x.clone() for name, x in caption.items()} for caption in encoded]  # not batch views

            yield encode

    @contextmanager
    def video(self, device: torch.device) -> Iterator[Callable[[Tensors], Tensors]]:
        vae = _Vae(self._family, self.spec, device)

        def encode(media: Tensors) -> Tensors:
            if "video" not in media:
                return {}
            latents, expected = vae.encode(media["video"]), self.spec.latent_shape(*media["video"].shape[:3])
            if latents.shape != expected:
                raise UserError(
                    f"{self.spec.family}.encode_video gave latents of {list(latents.shape)}, but its `describe` "
                    f"implies {list(expected)}. Make the two agree."
                )
            return {"latents": latents}

        with devices.freeing(vae.model):
            yield encode

    def normalise(self, latents: Tensor) -> Tensor:
        raise UserError(f"{self.spec.family} cannot read precomputed latents. Give it the videos as --data.")

    def _identity(self, method: Callable[..., Any], *components: str) -> str:
        code = hashlib.sha256(inspect.getsource(method).encode()).hexdigest()[:16]
        files = hub.component_identity(self.spec, *components)
        return f"{self.spec.family}-{self._family.cache_version} {code} {files}"


class _Sampler(BaseSampler):
    """The pipeline's scheduler with classifier-free guidance, on the timesteps that a family sets."""

    def __init__(self, family: DiffusersFamily, spec: Spec, dit: nn.Module) -> None:
        super().__init__(spec, dit, partial(_Vae, family))
        self._family = family

    def denoise(
        self, noise: Tensor, conditioning: Tensors, negative: Tensors, steps: int, guidance: float | None
    ) -> Tensor:
        scheduler = hub.load_scheduler(self.spec, shift=self.spec.shift)
        self._family.set_timesteps(scheduler, steps, noise.shape[1:])
        if not scheduler.timesteps.isfinite().all():
            raise UserError(f"{self.spec.family}'s scheduler gives NaN timesteps with steps={steps}. Take more steps.")
        scale = self.spec.guidance if guidance is None else guidance
        return schedulers.solver_loop(guided_velocity(self.dit, conditioning, negative, scale), noise, scheduler)


def _unsupported(spec: Spec, flag: str) -> UserError:
    return UserError(f"{spec.family} runs diffusers' own forward pass, which does not support {flag}. Leave it out.")
