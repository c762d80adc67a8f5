"""Aliases for models/, weights/, schedulers.py and distill.py."""

MODULES: dict[str, str] = {
    "models.sources": "weights.hub",
    "models.tensor_files": "weights.tensor_files",
    "models.weight_files": "weights.weight_files",
    "models.lora_files": "weights.lora_files",
    "models.export": "weights.export",
    "models.names": "weights.weight_files",
    "weights.key_maps": "weights.weight_files",
    "models.guidance": "schedulers",
    "models.encoding": "models.pipeline",
    "models.wan.names": "models.wan.key_map",
    "models.wan.vae": "models.wan.encoder",
    "models.wan.experts": "models.wan.spec",
    "models.hunyuan.names": "models.hunyuan.key_map",
    "models.hunyuan.vae": "models.hunyuan.encoder",
}
NAMES: dict[str, dict[str, str]] = {
    "schedulers": {"steered": "classifier_free_guidance"},
    "weights.hub": {"load_whole": "load_component"},
    "weights.weight_files": {"Naming": "KeyMap", "Link": "KeyMapEntry"},
    "weights.lora_files": {"WHOLE_PREFIX": "FULL_TENSOR_PREFIX"},
    "models.wan.key_map": {"NAMING": "KEY_MAP"},
    "models.hunyuan.key_map": {"NAMING": "KEY_MAP"},
}
MEMBERS: dict[str, dict[str, str]] = {}
KEYWORDS: dict[str, dict[str, str]] = {
    "weights.export:write_comfyui": {"naming": "key_map"},
    "weights.export:write_pipeline": {"naming": "key_map"},
}
