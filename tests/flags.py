"""Command lines for tests."""


def override(usual, own):
    """The words of both, without those flags of `usual` that `own` sets again. A repeated list flag would add up."""
    usual, own = (flags.split() if isinstance(flags, str) else list(flags) for flags in (usual, own))
    again = {word.partition("=")[0] for word in own if word.startswith("--")}
    words, keep = [], True
    for word in usual:
        keep = word.partition("=")[0] not in again if word.startswith("--") else keep
        words += [word] * keep
    return words + own
