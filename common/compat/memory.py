"""Old names of the memory, attention and quantisation code, and of the transformers."""

MODULES: dict[str, str] = {
    "card": "memory.devices",
    "ladder": "memory.planner",
    "activations": "memory.checkpointing",
    "offload": "memory.offload",
    "replay": "memory.cuda_graphs",
    "sparse": "attention.sparse",
    "causal.attention": "attention.block_causal",
    "models.feed_forward": "models.layers",
    "models.rope": "models.layers",
    "run.planner": "run.placement",
    "memory.activations": "memory.checkpointing",
    "models.wan.arrangement": "models.wan.layout",
}
NAMES: dict[str, dict[str, str]] = {
    "attention.block_causal": {"Run": "Segment"},
    "memory": {
        "Keep": "memory.checkpointing:CheckpointPolicy",
        "Footprint": "memory.checkpointing:ActivationSizes",
        "Once": "memory.checkpointing:SelectiveCheckpoint",
        "checkpointed": "memory.checkpointing:checkpointed",
    },
    "memory.checkpointing": {"Rung": "MemoryMode", "available": "memory.devices:activation_room"},
    "memory.cuda_graphs": {"Replays": "CudaGraphs"},
    "memory.offload": {
        "Parcel": "PinnedBuffer",
        "Shuttle": "BlockOffloader",
        "Trail": "ActivationOffloader",
        "trail": "activation_offloader",
    },
    "memory.planner": {"Demand": "Estimate"},
    "models.layers": {"table": "rope_table"},
    "models.wan.layout": {"Arrangement": "AttentionLayout"},
    "quant": {"Draws": "RoundingSeeds"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "memory.planner:Plan": {"rung": "mode", "at_rest": "all_resident"},
    "models.transformer:Transformer": {
        "units": "block_list",
        "demand": "estimate_memory",
        "skeleton": "meta_model",
        "first_value": "initial_value",
        "fresh": "initial_values",
        "make_room": "add_optional_layers",
        "keeps": "checkpoint_policies",
        "rung": "memory_mode",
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
