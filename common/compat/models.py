"""Aliases of one part of the library."""

MODULES: dict[str, str] = {
    "models.sources": "weights.hub",
    "models.tensor_files": "weights.tensor_files",
    "models.weight_files": "weights.weight_files",
    "models.lora_files": "weights.lora_files",
    "models.export": "weights.export",
    "models.names": "weights.key_maps",
}
NAMES: dict[str, dict[str, str]] = {}
MEMBERS: dict[str, dict[str, str]] = {}
KEYWORDS: dict[str, dict[str, str]] = {}
