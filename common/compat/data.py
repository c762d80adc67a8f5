"""Old names of the data pipeline, for plain clips and for multi-shot scenes."""

MODULES: dict[str, str] = {
    "data.clips": "data.loader",
    "data.draws": "data.batch",
    "data.media.survey": "data.media.probe",
    "data.reel_batches": "causal.batches",
    "data.reel_preparation": "causal.batches",
    "data.reels": "causal.multishot",
    "data.shots": "causal.shots",
    "data.stories": "causal.multishot",
    "data.halo": "causal.batches",
    "causal.preparation": "causal.batches",
    "causal.multishot_prompts": "causal.multishot",
}
NAMES: dict[str, dict[str, str]] = {
    "data.media.probe": {"look_at": "probe_path"},
    "data.rows": {"Seen": "MediaInfo"},
    "causal.batches": {"ReelBatch": "MultiShotBatch", "Reels": "MultiShotClips", "prepare_reels": "prepare_multishot"},
    "causal.multishot": {
        "Reel": "MultiShotSample",
        "Story": "MultiShotPrompt",
        "encode_story": "encode_multishot_prompt",
    },
    "causal.shots": {"Take": "ShotSegment", "Cutter": "SceneCutter", "share_out": "allocate_blocks"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "data.loader:Loader": {"rehearsing": "probing"},
    "causal.batches:MultiShotBatch": {
        "script": "block_conditioning",
        "filled": "real_blocks",
        "counted": "loss_frames",
    },
    "causal.multishot:MultiShotPrompt": {"wishes": "durations"},
}
KEYWORDS: dict[str, dict[str, str]] = {"causal.multishot:encode_multishot_prompt": {"story": "prompt"}}
