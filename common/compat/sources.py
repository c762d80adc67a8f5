"""Aliases of one part of the library."""

MODULES: dict[str, str] = {}
NAMES: dict[str, dict[str, str]] = {}
MEMBERS: dict[str, dict[str, str]] = {}
KEYWORDS: dict[str, dict[str, str]] = {}
