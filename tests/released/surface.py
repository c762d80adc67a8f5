"""What a program written against a release may rely on: flags, and the names that its recipes and docs use."""

import ast
import dataclasses
import inspect
import pkgutil
import re
import runpy
import sys
import textwrap
import typing
from pathlib import PurePath

IN_THE_DOCS = (
    "reeltune.ASSETS",
    "reeltune.common.memory.checkpointing.checkpointed",
    "reeltune.common.memory.checkpointing.SelectiveCheckpoint",
    "reeltune.common.models.families.Family",
)
# generate.py and convert_lora.py reach these through `families`.
OF_EACH_FAMILY = tuple(
    f"reeltune.common.models.{family}.{name}"
    for family in ("wan", "hunyuan")
    for name in ("read_spec", "build", "Encoder", "Sampler")
)


def flags(recipe):
    """Each flag's default, and its choices if it has a list of them."""
    config = runpy.run_path(str(recipe))["Config"]
    hints, found = typing.get_type_hints(config), {}
    for field in dataclasses.fields(config):
        if field.name != "given":
            found[field.name] = {} if field.default is dataclasses.MISSING else {"default": _plain(field.default)}
            if choices := _choices(hints[field.name]):
                found[field.name]["choices"] = choices
    return found


def parameters(value):
    """Of something callable, such as `["a", "b=1", "*", "c=None"]`. Defaults that are objects show as `?`."""
    try:
        signature = inspect.signature(value)
    except (TypeError, ValueError):
        return None
    words = []
    for parameter in signature.parameters.values():
        stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
        if parameter.kind is parameter.KEYWORD_ONLY and not any(word.startswith("*") for word in words):
            words.append("*")
        simple = isinstance(parameter.default, bool | int | float | str | tuple | None)
        default = "" if parameter.default is parameter.empty else f"={parameter.default!r}" if simple else "=?"
        words.append(f"{stars}{parameter.name}{default}")
    return words


def breaks(old, new):
    """Why a call that fitted the parameters `old` may not fit `new`, or mean something else."""
    (old_order, old_named, old_stars), (new_order, new_named, new_stars) = _split(old), _split(new)
    faults = [f"{stars}args is gone" for stars in old_stars - new_stars]
    if new_order[: len(old_order)] != old_order:
        faults.append(f"the positional parameters were {old_order} and are {new_order}")
    for name, default in old_named.items():
        if name not in new_named:
            faults.append(f"{name} is gone")
        elif default and new_named[name] != default:
            faults.append(f"{name} defaulted to {default}")
    return faults + [f"{name} is new and required" for name, d in new_named.items() if not d and name not in old_named]


def resolve(dotted):
    return pkgutil.resolve_name(dotted)


def members(cls):
    """Methods with their parameters, and attributes with None. Those that methods assign to `self` count."""
    found = {}
    for owner in reversed(cls.__mro__):
        if owner.__module__.startswith("reeltune"):
            found |= dict.fromkeys([*inspect.get_annotations(owner), *_assigned(owner)])
            for name in vars(owner):
                value = inspect.getattr_static(cls, name)
                found[name] = parameters(getattr(value, "__func__", value)) if inspect.isroutine(value) else None
    return found


def library_classes():
    """Every class of the modules loaded so far, by its name and by the names that it had in a release."""
    from reeltune.common import compat

    found = {}
    for module, names in compat.NAMES.items():
        for name in names:
            if inspect.isclass(value := resolve(f"{compat.PACKAGE}{module}.{name}")):
                found.setdefault(name, []).append(value)
    for name, module in list(sys.modules.items()):
        if name.startswith("reeltune.common"):
            for value in vars(module).values():
                if inspect.isclass(value) and value.__module__ == name:
                    found.setdefault(value.__name__, []).append(value)
    return found


def describe(folder):
    """`names` are import paths. `returned` are classes that recipes only get handed, so they may move."""
    recipes = sorted(folder.rglob("*.py"))
    by_recipe = {recipe.relative_to(folder).as_posix(): flags(recipe) for recipe in recipes}
    surface = {"flags": by_recipe, "names": {}, "returned": {}}
    trees = [ast.parse(recipe.read_text()) for recipe in recipes]
    used = {node.attr for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)}
    used = used - {"__init__"} | {"forward"}
    named = {name: resolve(name) for name in sorted({*IN_THE_DOCS, *OF_EACH_FAMILY}.union(*map(_imported, trees)))}
    mentioned = []

    def used_members(cls, calls=frozenset()):
        kept = {name: words for name, words in sorted(members(cls).items()) if name in used | calls}
        for name in kept:
            mentioned.extend(str(inspect.get_annotations(owner).get(name, "")) for owner in cls.__mro__)
            value = inspect.getattr_static(cls, name, None)
            mentioned.append(_returns(getattr(value, "fget", getattr(value, "__func__", value))))
        return kept

    for name, value in named.items():
        entry = surface["names"][name] = {}
        if inspect.isclass(value):
            entry["members"] = used_members(value, {"__call__"})
        called = any(name.rpartition(".")[2] in _called(tree) for tree in trees)
        if inspect.isfunction(value) or (called and inspect.isclass(value)):
            entry["parameters"] = parameters(value)
            mentioned.append(_returns(value))
    mentioned.append("reeltune.common.distributed.world.World")  # `run.world`, which has no annotation
    while mentioned:
        for path in re.findall(r"reeltune[\w.]+", mentioned.pop()):
            cls = resolve(path)
            if inspect.isclass(cls) and cls not in named.values() and cls.__name__ not in surface["returned"]:
                surface["returned"][cls.__name__] = used_members(cls)
    surface["returned"] = {name: kept for name, kept in surface["returned"].items() if kept}
    return surface


def _returns(function):
    return str(getattr(function, "__annotations__", {}).get("return", ""))


def _called(tree):
    calls = (node.func for node in ast.walk(tree) if isinstance(node, ast.Call))
    return {getattr(function, "attr", getattr(function, "id", None)) for function in calls}


def _imported(tree):
    """The names that a script imports from the library, and those that it takes from an imported module."""
    aliases = {
        alias.asname or alias.name: f"{node.module}.{alias.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.startswith("reeltune")
        for alias in node.names
    }
    names = set(aliases.values())
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and (path := aliases.get(getattr(node.value, "id", None))):
            names |= {f"{path}.{node.attr}"} if inspect.ismodule(resolve(path)) else set()
    return names


def _assigned(cls):
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(cls))))
    stored = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store))
    return [node.attr for node in stored if getattr(node.value, "id", None) == "self"]


def _split(words):
    order, named, stars, positional = [], {}, set(), True
    for word in words:
        if word.startswith("*"):
            stars |= {word[: word.count("*")]} if word != "*" else set()
            positional = False
        else:
            name, _, named[word.partition("=")[0]] = word.partition("=")
            order += [name] * positional
    return order, named, stars


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(typing.get_args(hint))
    return [choice for argument in typing.get_args(hint) for choice in _choices(argument)]


def _plain(value):
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return str(value) if isinstance(value, PurePath) else value
