"""Trigger words in captions and in sample prompts, and the class words that take their place."""

import re
import unicodedata
from collections.abc import Sequence

from reeltune.common import console

PLACEHOLDER = "[trigger]"
_PLACEHOLDER = re.compile(re.escape(PLACEHOLDER), re.IGNORECASE)
_UNSPACED_SCRIPTS = (
    *("CJK", "IDEOGRAPHIC", "HIRAGANA", "KATAKANA", "HALFWIDTH", "HANGUL"),
    *("THAI", "LAO", "KHMER", "MYANMAR", "TIBETAN"),
)
"""Scripts that put no space between a word and the next, or its particle, by the start of their Unicode names."""


def has_placeholder(caption: str) -> bool:
    """Whether the caption has `[trigger]` in it."""
    return "[" in caption and bool(_PLACEHOLDER.search(caption))


def fill_placeholder(caption: str, word: str) -> str:
    """The caption with `word` in place of each `[trigger]`."""
    return " ".join(word.join(_PLACEHOLDER.split(caption)).split()) if has_placeholder(caption) else caption


def has_word(caption: str, word: str) -> bool:
    """Whether the caption has the word, and not only as a part of a longer one."""
    return len(_split_at_word(caption, word)) > 1


def replace_word(caption: str, word: str, other: str) -> str:
    """The caption with `other` wherever it has `word`."""
    parts = _split_at_word(caption, word)
    return " ".join(other.join(parts).split()) if len(parts) > 1 else caption


def with_trigger(caption: str, trigger: str) -> str:
    """A training caption with the trigger word: in place of `[trigger]`, or in front if the caption lacks it."""
    if has_placeholder(caption):
        return fill_placeholder(caption, trigger)
    return caption if has_word(caption, trigger) else f"{trigger} {caption}"


def for_sampling(prompts: Sequence[str], triggers: Sequence[str]) -> list[str]:
    """The prompts with the first trigger word in place of `[trigger]`, and a warning if some have none.

    It is never put in front: a prompt without it is how one checks what else the model still draws.
    """
    if not triggers:
        if example := next(filter(has_placeholder, prompts), None):
            console.warn(f"The prompt {example[:50]!r} has {PLACEHOLDER}, but there is no trigger word to put there.")
        return list(prompts)
    filled = [fill_placeholder(prompt, triggers[0]) for prompt in prompts]
    if lacking := [prompt for prompt in filled if not any(has_word(prompt, word) for word in triggers)]:
        console.warn(
            f"{len(lacking):,} of {len(filled):,} prompts lack the trigger word {' or '.join(triggers)}, such as "
            f"{lacking[0][:50]!r}. Write it, or {PLACEHOLDER}, in those that should show what was trained."
        )
    return filled


def _split_at_word(caption: str, word: str) -> list[str]:
    """The text before, between and after the word's occurrences. An accent may be composed or not."""
    text, word = unicodedata.normalize("NFC", caption), unicodedata.normalize("NFC", word)
    parts, done = [], 0
    for match in re.finditer(re.escape(word), text):
        start, end = match.span()
        if not _same_word(text[start - 1 : start], word[0]) and not _same_word(word[-1], text[end : end + 1]):
            parts.append(text[done:start])
            done = end
    return [*parts, text[done:]]


def _same_word(left: str, right: str) -> bool:
    """Whether two neighbouring characters are sure to be of one word."""
    return all(
        (char.isalnum() or char == "_" or (char and unicodedata.category(char).startswith("M")))
        and not unicodedata.name(char, "").startswith(_UNSPACED_SCRIPTS)
        for char in (left, right)
    )
