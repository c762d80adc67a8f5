"""Aliases of one part of the library."""

MODULES: dict[str, str] = {"run.tracker": "run.metrics"}
NAMES: dict[str, dict[str, str]] = {"run.samples": {"rehearse": "probe_memory", "Job": "SampleWriter"}}
MEMBERS: dict[str, dict[str, str]] = {}
KEYWORDS: dict[str, dict[str, str]] = {}
