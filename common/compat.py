"""Backward compatibility: the import paths and names of earlier releases, as aliases of today's.

Nothing else in the project uses an old name. Paths in the tables are relative to `reeltune.common`.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGE = "reeltune.common."

MODULES: dict[str, str] = {
    "activations": "memory.checkpointing",
    "card": "memory.devices",
    "causal.attention": "attention.block_causal",
    "causal.cache": "causal.kv_cache",
    "causal.sampler": "causal.stream",
    "causal.start": "causal.stages",
    "data.clips": "data.loader",
    "data.reel_batches": "causal.batches",
    "data.reel_preparation": "causal.batches",
    "data.script": "causal.conditioning",
    "data.shots": "causal.shots",
    "data.stories": "causal.multishot",
    "ladder": "memory.planner",
    "models.export": "weights.export",
    "models.feed_forward": "models.layers",
    "models.guidance": "schedulers",
    "models.hunyuan.vae": "models.hunyuan.encoder",
    "models.lora_files": "weights.lora_files",
    "models.names": "weights.weight_files",
    "models.sources": "weights.hub",
    "models.tensor_files": "weights.tensor_files",
    "models.wan.arrangement": "models.wan.layout",
    "models.wan.experts": "models.wan.spec",
    "models.wan.trio": "models.wan.dmd_models",
    "models.wan.vae": "models.wan.encoder",
    "models.weight_files": "weights.weight_files",
    "offload": "memory.offload",
    "parallel": "distributed.world",
    "replay": "memory.cuda_graphs",
    "run.backend": "distributed.backend",
    "run.fsdp": "distributed.fsdp",
    "run.logbook": "run.metrics",
    "run.startup": "distributed.startup",
    "run.tracker": "run.metrics",
    "run.zero": "distributed.zero",
    "sequence": "distributed.sequence",
    "sparse": "attention.sparse",
    "watchdog": "distributed.watchdog",
}
"""Old module path: today's."""
NAMES: dict[str, dict[str, str]] = {
    "causal.batches": {"ReelBatch": "MultiShotBatch", "Reels": "MultiShotClips", "prepare_reels": "prepare_multishot"},
    "causal.conditioning": {"Script": "BlockConditioning", "make_script": "make_conditioning"},
    "causal.multishot": {"Story": "MultiShotPrompt", "encode_story": "encode_multishot_prompt"},
    "causal.recycling": {"Recycler": "ErrorBuffer"},
    "causal.stages": {
        "alone": "build_student",
        "from_file": "init_from_file",
        "from_run": "init_from_run",
        "with_frozen_start": "build_student_and_teacher",
        "with_scorers": "build_dmd_models",
    },
    "causal.stream": {
        "Sampler": "CausalSampler",
        "StreamConfig": "StreamFlags",
        "Streaming": "StreamingConfig",
        "check_room": "check_memory",
        "load": "load_sampler",
        "settle": "resolve_config",
        "tell": "prompt_from_flags",
        "write": "write_video",
    },
    "causal.trajectories": {"Trajectories": "TrajectoryCache", "kept_in": "open_cache"},
    "data.rows": {"as_fault": "as_unusable", "naming": "errors_about"},
    "memory": {
        "Keep": "memory.checkpointing:CheckpointPolicy",
        "Footprint": "memory.checkpointing:ActivationSizes",
        "Once": "memory.checkpointing:SelectiveCheckpoint",
        "checkpointed": "memory.checkpointing:checkpointed",
    },
    "memory.offload": {
        "Parcel": "PinnedBuffer",
        "Shuttle": "BlockOffloader",
        "Trail": "ActivationOffloader",
        "trail": "activation_offloader",
    },
    "memory.planner": {"Demand": "Estimate"},
    "models.wan.dmd_models": {"Part": "DMDModel"},
    "models.wan.layout": {"Arrangement": "AttentionLayout"},
    "models.wan.vae_stream": {"halo": "encoder_halo"},
    "run.metrics": {"Logbook": "MetricsLogger"},
    "weights.weight_files": {"Naming": "KeyMap", "Link": "KeyMapEntry"},
}
"""By today's module, old name: today's, which is `module:name` if it is elsewhere."""
MEMBERS: dict[str, dict[str, str]] = {
    "causal.batches:MultiShotBatch": {"script": "block_conditioning"},
    "causal.conditioning:BlockConditioning": {
        "given": "given_frames",
        "impose": "apply_first_frame",
        "saying": "with_prompt",
    },
    "causal.recycling:ErrorBuffer": {"spoil": "inject"},
    "causal.stream:StreamingConfig": {"read": "from_metadata", "scale": "guidance_scale"},
    "data.loader:Loader": {"rehearsing": "probing"},
    "data.rows:Row": {"fault": "error"},
    "distributed.world:World": {"alive": "heartbeat", "unhurried": "no_timeout"},
    "models.transformer:Transformer": {
        "units": "block_list",
        "demand": "estimate_memory",
        "skeleton": "meta_model",
        "first_value": "initial_value",
        "make_room": "add_optional_layers",
    },
    "models.wan.dmd_models:DMDModel": {"models": "transformers"},
    "run.role:Role": {"rehearsing": "probing"},
    "run.run:Run": {"rehearsing": "probing"},
}
"""By today's `module:Class`, old attribute or method: today's."""
KEYWORDS: dict[str, dict[str, str]] = {
    "causal.forcing:bidirectional": {"script": "conditioning"},
    "causal.forcing:diffusion_forced": {"script": "conditioning"},
    "causal.forcing:guided": {"script": "conditioning"},
    "causal.forcing:teacher_forced": {"script": "conditioning"},
    "causal.multishot:encode_multishot_prompt": {"story": "prompt"},
    "causal.rollout:self_rollout": {"script": "conditioning"},
    "causal.stream:CausalSampler.blocks": {"script": "conditioning"},
    "causal.stream:check_memory": {"how": "streaming"},
    "causal.stream:load_sampler": {"how": "streaming"},
    "causal.stream:prompt_from_flags": {"how": "streaming"},
    "causal.trajectories:TrajectoryCache.__init__": {"reels": "clips"},
    "causal.trajectories:open_cache": {"how": "streaming", "reels": "clips"},
    "data.rows:Row.__init__": {"fault": "error"},
    "memory.checkpointing:checkpointed": {"keep": "policy"},
    "memory.offload:BlockOffloader.load": {"alive": "heartbeat"},
    "memory.planner:choose": {"demands": "estimates", "named": "mode"},
    "models.hunyuan.block:DualBlock.forward": {"shared": "context", "keep": "policy"},
    "models.hunyuan.block:SingleBlock.forward": {"shared": "context", "keep": "policy"},
    "models.wan.block:WanBlock.forward": {"shared": "context", "keep": "policy"},
    "run.run:Run.keep": {"holder": "stateful"},
    "run.run:Run.steps": {"rehearse": "probe_steps"},
    "weights.export:write_comfyui": {"naming": "key_map"},
    "weights.export:write_pipeline": {"naming": "key_map"},
}
"""By today's `module:function` or `module:Class.method`, old parameter name: today's."""


def install() -> None:
    """Hook into `import`, so that a module gets its aliases when it is first loaded and not before."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(PACKAGE):
            return None
        name = fullname.removeprefix(PACKAGE)
        if name in MODULES:
            return ModuleSpec(fullname, _MovedLoader(fullname, ""))
        if not any(key.partition(":")[0] == name for key in (*NAMES, *MEMBERS, *KEYWORDS)):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _AliasingLoader(fullname, spec.origin)
        return spec


class _MovedLoader(SourceFileLoader):
    """Importing the old path gives today's module itself."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(PACKAGE + MODULES[self.name.removeprefix(PACKAGE)])


class _AliasingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = self.name.removeprefix(PACKAGE)
        vars(module)["__getattr__"] = functools.partial(_old_name, name)
        for path, members in MEMBERS.items():
            if path.startswith(f"{name}:"):
                for old, new in members.items():
                    _alias_member(getattr(module, path.partition(":")[2]), old, new)
        for path, keywords in KEYWORDS.items():
            if path.startswith(f"{name}:"):
                *classes, function = path.partition(":")[2].split(".")
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, function, _accepting(getattr(owner, function), keywords))


def _old_name(module: str, name: str) -> Any:
    if (new := NAMES.get(module, {}).get(name)) is None:
        raise AttributeError(f"module '{PACKAGE}{module}' has no attribute '{name}'")
    return pkgutil.resolve_name(PACKAGE + (new if ":" in new else f"{module}:{new}"))


def _alias_member(cls: type, old: str, new: str) -> None:
    """The alias looks `new` up on each use, so that it follows subclasses' overrides."""
    member = inspect.getattr_static(cls, new, None)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, new)(*args, **kwargs)

    if isinstance(member, classmethod):
        setattr(cls, old, classmethod(functools.wraps(member.__func__)(call)))
    elif inspect.isfunction(member):
        setattr(cls, old, functools.wraps(member)(call))
    else:
        setattr(cls, old, property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value)))


def _accepting(function: Callable[..., Any], keywords: dict[str, str]) -> Callable[..., Any]:
    """`function`, taking its old keywords too. Its signature shows those, as the releases' did."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{keywords.get(name, name): value for name, value in kwargs.items()})

    signature, released = inspect.signature(function), {new: old for old, new in keywords.items()}
    parameters = [p.replace(name=released.get(p.name, p.name)) for p in signature.parameters.values()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call
