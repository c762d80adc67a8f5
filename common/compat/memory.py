"""Old names of the memory, attention and quantisation code, and of the transformers."""

MODULES: dict[str, str] = {
    "card": "memory.devices",
    "ladder": "memory.planner",
    "offload": "memory.offload",
    "replay": "memory.cuda_graphs",
    "sparse": "attention.sparse",
    "causal.attention": "attention.block_causal",
    "models.wan.arrangement": "models.wan.layout",
}
NAMES: dict[str, dict[str, str]] = {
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
    "models.wan.layout": {"Arrangement": "AttentionLayout"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "models.transformer:Transformer": {
        "units": "block_list",
        "demand": "estimate_memory",
        "skeleton": "meta_model",
        "first_value": "initial_value",
        "make_room": "add_optional_layers",
    },
}
_BLOCK = {"shared": "context", "keep": "policy"}
KEYWORDS: dict[str, dict[str, str]] = {
    "memory.checkpointing:checkpointed": {"keep": "policy"},
    "memory.offload:BlockOffloader.load": {"alive": "heartbeat"},
    "memory.planner:choose": {"demands": "estimates", "named": "mode"},
    "models.wan.block:WanBlock.forward": _BLOCK,
    "models.hunyuan.block:DualBlock.forward": _BLOCK,
    "models.hunyuan.block:SingleBlock.forward": _BLOCK,
}
