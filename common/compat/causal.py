"""Aliases for causal training and sampling, and for DMD's models."""

MODULES: dict[str, str] = {
    "causal.cache": "causal.kv_cache",
    "causal.sampler": "causal.stream",
    "causal.start": "causal.stages",
    "data.script": "causal.conditioning",
    "models.wan.trio": "models.wan.dmd_models",
}
NAMES: dict[str, dict[str, str]] = {
    "causal.conditioning": {"Script": "BlockConditioning", "make_script": "make_conditioning"},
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
    "models.wan.dmd_models": {"Part": "DMDModel"},
    "models.wan.vae_stream": {"halo": "encoder_halo"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "causal.conditioning:BlockConditioning": {
        "given": "given_frames",
        "impose": "apply_first_frame",
        "saying": "with_prompt",
    },
    "causal.recycling:ErrorBuffer": {"spoil": "inject"},
    "causal.stream:StreamingConfig": {"read": "from_metadata", "scale": "guidance_scale"},
    "models.wan.dmd_models:DMDModel": {"models": "transformers"},
}
KEYWORDS: dict[str, dict[str, str]] = {
    "causal.forcing:bidirectional": {"script": "conditioning"},
    "causal.forcing:diffusion_forced": {"script": "conditioning"},
    "causal.forcing:guided": {"script": "conditioning"},
    "causal.forcing:teacher_forced": {"script": "conditioning"},
    "causal.rollout:self_rollout": {"script": "conditioning"},
    "causal.stream:CausalSampler.blocks": {"script": "conditioning"},
    "causal.stream:check_memory": {"how": "streaming"},
    "causal.stream:load_sampler": {"how": "streaming"},
    "causal.stream:prompt_from_flags": {"how": "streaming"},
    "causal.trajectories:TrajectoryCache.__init__": {"reels": "clips"},
    "causal.trajectories:open_cache": {"how": "streaming", "reels": "clips"},
}
