"""Old names of the data pipeline, for plain clips and for multi-shot scenes."""

MODULES: dict[str, str] = {
    "data.reel_batches": "causal.batches",
    "data.reel_preparation": "causal.batches",
    "data.shots": "causal.shots",
    "data.stories": "causal.multishot",
}
NAMES: dict[str, dict[str, str]] = {
    "causal.batches": {"ReelBatch": "MultiShotBatch", "Reels": "MultiShotClips", "prepare_reels": "prepare_multishot"},
    "causal.multishot": {"Story": "MultiShotPrompt", "encode_story": "encode_multishot_prompt"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "causal.batches:MultiShotBatch": {"script": "block_conditioning"},
    "data.loader:Loader": {"rehearsing": "probing"},
}
KEYWORDS: dict[str, dict[str, str]] = {"causal.multishot:encode_multishot_prompt": {"story": "prompt"}}
