"""Multi-shot data in LongLive's layout."""

import json

import numpy as np

from tests.data import helpers


def write(root, name, shots):
    """`shots` are pairs of a caption and uint8 frames; without frames, the scene is prompts alone."""
    (root / "caption" / name).mkdir(parents=True)
    for number, (caption, frames) in enumerate(shots, 9):  # 9 comes before 10
        (root / "caption" / name / f"{number}.json").write_text(json.dumps({"caption": caption}))
        if frames is not None:
            helpers.write(root / "video" / name / f"{number}.mp4", frames)
    return root


def blotches(frames, size, seed):
    coarse = np.random.default_rng(seed).integers(0, 256, (frames, size // 8, size // 8, 3), np.uint8)
    return coarse.repeat(8, 1).repeat(8, 2)


def unequal(root, size=48):
    """In blocks of one latent frame, the scenes fill 7 (with frames to spare), 5 and 2."""
    lengths = {"long": (13, 18), "middle": (5, 8, 4), "short": (5,)}
    for seed, (name, frames) in enumerate(lengths.items()):
        captions = (f"a {colour} ball moving{' left' * seed}" for colour in ("red", "green", "blue"))
        write(root, name, [(next(captions), blotches(count, size, [seed, count])) for count in frames])
    return root
