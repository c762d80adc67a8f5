"""Aliases of one part of the library."""

MODULES: dict[str, str] = {"data.media.survey": "data.media.probe"}
NAMES: dict[str, dict[str, str]] = {"data.rows": {"Seen": "MediaInfo"}}
MEMBERS: dict[str, dict[str, str]] = {"data.loader:Loader": {"rehearsing": "probing"}}
KEYWORDS: dict[str, dict[str, str]] = {}
