"""Aliases of one part of the library."""

MODULES: dict[str, str] = {
    "models.wan.arrangement": "models.wan.layout",
    "models.wan.trio": "models.wan.dmd_models",
    "data.reels": "causal.multishot",
    "data.reel_batches": "causal.batches",
    "data.reel_preparation": "causal.preparation",
    "data.shots": "causal.shots",
    "data.script": "causal.conditioning",
    "data.stories": "causal.multishot_prompts",
    "data.halo": "causal.halo",
    "causal.fixed": "causal.static_cache",
}
NAMES: dict[str, dict[str, str]] = {
    "causal.static_cache": {"FixedRollout": "StaticRollout"},
    "causal.stream": {"settle": "resolve_config"},
    "causal.batches": {"ReelBatch": "MultiShotBatch", "Reels": "MultiShotClips"},
    "causal.preparation": {"prepare_reels": "prepare_multishot"},
    "causal.multishot": {"Reel": "MultiShotSample"},
    "causal.conditioning": {"Script": "BlockConditioning", "make_script": "make_conditioning"},
    "causal.shots": {"Take": "ShotSegment"},
    "causal.multishot_prompts": {"Story": "MultiShotPrompt", "encode_story": "encode_multishot_prompt"},
    "models.wan.layout": {"Arrangement": "AttentionLayout"},
}
MEMBERS: dict[str, dict[str, str]] = {}
KEYWORDS: dict[str, dict[str, str]] = {}
