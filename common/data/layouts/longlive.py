"""LongLive's folders of scenes, each with its numbered shots."""

import os
import re
from collections import defaultdict
from collections.abc import Sequence

from reeltune.common.data.layouts import sidecars, text
from reeltune.common.data.layouts.columns import Wanted
from reeltune.common.data.rows import MEDIA_SUFFIXES, File, Row, Uncaptioned, Unusable, rejecting, suffix

_SHOT = re.compile(r"(?:(video|caption)/)([^/]+)/(\d+)(\.\w+)")


def read(files: Sequence[str], root: str, wanted: Wanted) -> list[Row]:
    """`video/<scene>/<n>.mp4` with `caption/<scene>/<n>.json`, or the captions alone. Empty for any other layout."""
    base = os.path.dirname(root) if os.path.basename(root) == "caption" else root
    if not os.path.isdir(os.path.join(base, "caption")):
        return []
    clips: dict[tuple[str, int], str] = {}
    captions: dict[tuple[str, int], str] = {}
    strays = []
    for path in files:
        match = _SHOT.fullmatch(path, len(base) + 1)
        if match and match[1] == "caption" and match[4].lower() == ".json":
            captions[match[2], int(match[3])] = path
        elif suffix(path) in MEDIA_SUFFIXES:
            if match and match[1] == "video" and (match[2], int(match[3])) not in clips:
                clips[match[2], int(match[3])] = path
            else:
                strays.append(path)
    if not captions:
        return []

    scenes = defaultdict(list)
    for scene, number in sorted({*clips, *captions}):
        clip, caption = clips.get((scene, number)), captions.get((scene, number))
        row = Row(clip or caption or "", media={"video": File(clip)} if clip else {}, scene=f"{base}/{scene}")
        scenes[scene].append(row)
        with rejecting(row):
            if clips and not clip:
                raise Unusable("its clip is missing", f"Add video/{scene}/{number}.mp4, or remove the caption.")
            row.captions = sidecars.json_caption(File(caption), caption, wanted) if caption else ()
            if not row.captions:
                raise Uncaptioned("it has no caption", f'Write {{"caption": "..."}} in caption/{scene}/{number}.json.')
    for scene, rows in scenes.items():
        if os.path.isfile(path := os.path.join(base, "caption", scene, "shot_durations.txt")):
            for row, blocks in zip(rows, _durations(path), strict=False):
                row.blocks = blocks
    unnumbered = Unusable("it is not a numbered shot", "Name it video/<scene>/<number>.mp4.")
    return [row for rows in scenes.values() for row in rows] + [Row(path, fault=unnumbered) for path in strays]


def _durations(path: str) -> list[int]:
    words = re.findall(r"[^\s,;]+", text.read_text(path))
    if wrong := [word for word in words if not re.fullmatch(r"0*[1-9][0-9]{0,8}", word)]:
        raise Unusable(f"{path}: {wrong[0][:40]!r} is not a number of blocks", "Write one positive integer a shot.")
    return [int(word) for word in words]
