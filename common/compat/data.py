"""Old names of the data pipeline, for plain clips and for multi-shot scenes."""

MODULES: dict[str, str] = {
    "causal.multishot_prompts": "causal.multishot",
    "data.clips": "data.loader",
    "data.draws": "data.batch",
    "data.reel_batches": "causal.batches",
    "data.reel_preparation": "causal.batches",
    "data.reels": "causal.multishot",
    "data.shots": "causal.shots",
    "data.stories": "causal.multishot",
}
NAMES: dict[str, dict[str, str]] = {
    "causal.batches": {"ReelBatch": "MultiShotBatch", "Reels": "MultiShotClips", "prepare_reels": "prepare_multishot"},
    "causal.multishot": {
        "Reel": "MultiShotSample",
        "Story": "MultiShotPrompt",
        "encode_story": "encode_multishot_prompt",
    },
    "causal.shots": {"Take": "ShotSegment"},
    "data.rows": {"Seen": "MediaInfo"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "causal.batches:MultiShotBatch": {"script": "block_conditioning"},
    "data.loader:Loader": {"rehearsing": "probing"},
}
KEYWORDS: dict[str, dict[str, str]] = {"causal.multishot:encode_multishot_prompt": {"story": "prompt"}}
