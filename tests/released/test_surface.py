"""Today's code offers everything in each release's surface.json, which record.py took from that release."""

import json
from pathlib import Path

import pytest

from tests.released import stored, surface

ROOT = Path(__file__).parents[2]


@pytest.fixture(params=stored.RELEASES)
def release(request):
    return json.loads((stored.HERE / request.param / "surface.json").read_text())


def test_flags_keep_their_names_defaults_and_choices(release):
    for recipe, released in release["flags"].items():
        today = surface.flags(ROOT / "recipes" / recipe)
        assert released.keys() <= today.keys(), recipe
        for name, flag in released.items():
            assert "default" not in flag or today[name]["default"] == flag["default"], (recipe, name)
            assert set(flag.get("choices", ())) <= set(today[name].get("choices", ())), (recipe, name)
        assert not [name for name in today.keys() - released.keys() if "default" not in today[name]], recipe


def member_faults(cls, released):
    today, faults = surface.members(cls), []
    for name, words in released.items():
        if name not in today:
            faults.append(f"{name} is gone")
        elif words is not None:
            faults += [f"{name}: {fault}" for fault in surface.breaks(words, today[name] or [])]
    return faults


def test_names_keep_their_paths_members_and_parameters(release):
    faults = []
    for name, entry in release["names"].items():
        try:
            value = surface.resolve(name)
        except (ImportError, AttributeError):
            faults.append(f"{name} is gone")
            continue
        found = surface.breaks(entry["parameters"], surface.parameters(value)) if entry.get("parameters") else []
        found += member_faults(value, entry["members"]) if "members" in entry else []
        faults += [f"{name}: {fault}" for fault in found]
    assert not faults, "\n".join(faults)


def test_what_the_library_hands_out_keeps_its_members(release):
    for recipe in release["flags"]:
        surface.flags(ROOT / "recipes" / recipe)  # loads the modules
    classes = surface.library_classes()
    for name, released in release["returned"].items():
        assert min((member_faults(cls, released) for cls in classes[name]), key=len) == [], name


def test_todays_surface_can_be_recorded_with_its_examples():
    today = surface.describe(ROOT / "recipes")
    assert "block" in today["flags"]["examples/feature_head.py"]
    assert "optimizer=None" in today["names"]["reeltune.common.run.Run"]["members"]["train"]


@pytest.mark.parametrize(
    ("today", "fits"),
    [
        (lambda a, b=1, *, c=None: 0, True),
        (lambda a=0, b=1, c=None, d=2: 0, True),
        (lambda a, *, b=1, c=None: 0, False),
        (lambda x, b=1, *, c=None: 0, False),
        (lambda a, b=2, *, c=None: 0, False),
        (lambda a, b, *, c=None: 0, False),
        (lambda a, b=1: 0, False),
        (lambda a, b=1, *, d, c=None: 0, False),
    ],
)
def test_the_comparison_of_parameters(today, fits):
    assert (not surface.breaks(["a", "b=1", "*", "c=None"], surface.parameters(today))) == fits
