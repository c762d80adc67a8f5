"""Aliases of one part of the library."""

MODULES: dict[str, str] = {
    "card": "memory.devices",
    "ladder": "memory.planner",
    "activations": "memory.activations",
    "offload": "memory.offload",
    "replay": "memory.cuda_graphs",
    "sparse": "attention.sparse",
    "causal.attention": "attention.block_causal",
}
NAMES: dict[str, dict[str, str]] = {
    "memory.activations": {"Rung": "MemoryMode"},
    "memory.planner": {"Demand": "Estimate"},
    "memory.offload": {
        "Parcel": "PinnedBuffer",
        "Shuttle": "BlockOffloader",
        "Trail": "ActivationOffloader",
        "trail": "activation_offloader",
    },
    "memory.cuda_graphs": {"Replays": "CudaGraphs"},
    "memory": {
        "Keep": "memory.checkpointing:CheckpointPolicy",
        "Footprint": "memory.checkpointing:ActivationSizes",
        "Once": "memory.checkpointing:SelectiveCheckpoint",
        "checkpointed": "memory.checkpointing:checkpointed",
    },
}
MEMBERS: dict[str, dict[str, str]] = {
    "models.transformer:Transformer": {"units": "block_list", "demand": "estimate_memory", "skeleton": "meta_model"}
}
KEYWORDS: dict[str, dict[str, str]] = {"memory.offload:BlockOffloader.load": {"alive": "heartbeat"}}
