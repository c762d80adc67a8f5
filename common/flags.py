"""Range checks for flags, declared on the field: `steps: Annotated[int, Range(at_least=1)] = 1000`."""

import math
from dataclasses import dataclass, fields
from typing import Any, get_type_hints

from reeltune.common.errors import UserError


@dataclass(frozen=True, kw_only=True)
class Range:
    """The values that a numeric flag may take. None and words always pass; a tuple is checked item by item."""

    at_least: float = -math.inf
    above: float = -math.inf
    at_most: float = math.inf
    below: float = math.inf
    allow_inf: bool = False

    def __contains__(self, value: float) -> bool:
        if value == math.inf:
            return self.allow_inf
        return self.at_least <= value <= self.at_most and self.above < value < self.below

    def __str__(self) -> str:
        limits = {"at least": self.at_least, "above": self.above, "at most": self.at_most, "below": self.below}
        return " and ".join(f"{words} {x:g}" for words, x in limits.items() if math.isfinite(x)) or "a finite number"


def flag(name: str) -> str:
    """A config field's name as it is typed: `save_every` is `--save-every`."""
    return "--" + name.replace("_", "-")


def check_ranges(cfg: Any) -> None:
    """Refuse the first field of a config dataclass that lies outside its `Range`."""
    hints = get_type_hints(type(cfg), include_extras=True)
    for field in fields(cfg):
        value = getattr(cfg, field.name)
        values = value if isinstance(value, tuple) else (value,)
        for allowed in getattr(hints[field.name], "__metadata__", ()):
            if isinstance(allowed, Range) and any(not isinstance(x, str | None) and x not in allowed for x in values):
                raise UserError(f"{flag(field.name)} is {' '.join(map(str, values))}; it must be {allowed}.")
