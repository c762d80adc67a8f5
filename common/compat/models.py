"""Aliases for weights/."""

MODULES: dict[str, str] = {
    "models.sources": "weights.hub",
    "models.tensor_files": "weights.tensor_files",
    "models.weight_files": "weights.weight_files",
    "models.lora_files": "weights.lora_files",
    "models.export": "weights.export",
}
KEYWORDS: dict[str, dict[str, str]] = {
    "weights.export:write_comfyui": {"naming": "key_map"},
    "weights.export:write_pipeline": {"naming": "key_map"},
}
