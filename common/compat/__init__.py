"""Backward compatibility: the import paths and names of earlier releases, as aliases of today's.

Nothing else in the project uses an old name. Paths in the tables are relative to `reeltune.common`.
"""

import functools
import importlib
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

PACKAGE = "reeltune.common."

MODULES: dict[str, str] = {}
"""Old module path: today's."""
NAMES: dict[str, dict[str, str]] = {}
"""By today's module, old name: today's, which is `module:name` if it is elsewhere."""
MEMBERS: dict[str, dict[str, str]] = {}
"""By today's `module:Class`, old attribute or method: today's."""
KEYWORDS: dict[str, dict[str, str]] = {}
"""By today's `module:function` or `module:Class.method`, old parameter name: today's."""

for _part in pkgutil.iter_modules(__path__):
    _tables = vars(importlib.import_module(f"{__name__}.{_part.name}"))
    MODULES |= _tables.get("MODULES", {})
    for _name in ("NAMES", "MEMBERS", "KEYWORDS"):
        for _key, _rows in _tables.get(_name, {}).items():
            globals()[_name].setdefault(_key, {}).update(_rows)


def install() -> None:
    """Hook into `import`, so that a module gets its aliases when it is first loaded and not before."""
    sys.meta_path.insert(0, _Finder())


class _Finder:
    def find_spec(self, fullname: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not fullname.startswith(PACKAGE):
            return None
        name = fullname.removeprefix(PACKAGE)
        if name in MODULES:
            return ModuleSpec(fullname, _MovedLoader(fullname, ""))
        if not any(key.partition(":")[0] == name for key in (*NAMES, *MEMBERS, *KEYWORDS)):
            return None
        spec = PathFinder.find_spec(fullname, path)
        if spec and spec.origin:
            spec.loader = _AliasingLoader(fullname, spec.origin)
        return spec


class _MovedLoader(SourceFileLoader):
    """Importing the old path gives today's module itself."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[self.name] = importlib.import_module(PACKAGE + MODULES[self.name.removeprefix(PACKAGE)])


class _AliasingLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        name = self.name.removeprefix(PACKAGE)
        vars(module)["__getattr__"] = functools.partial(_old_name, name)
        for path, members in MEMBERS.items():
            if path.startswith(f"{name}:"):
                for old, new in members.items():
                    _alias_member(getattr(module, path.partition(":")[2]), old, new)
        for path, keywords in KEYWORDS.items():
            if path.startswith(f"{name}:"):
                *classes, function = path.partition(":")[2].split(".")
                owner = functools.reduce(getattr, classes, module)
                setattr(owner, function, _accepting(getattr(owner, function), keywords))


def _old_name(module: str, name: str) -> Any:
    if (new := NAMES.get(module, {}).get(name)) is None:
        raise AttributeError(f"module '{PACKAGE}{module}' has no attribute '{name}'")
    return pkgutil.resolve_name(PACKAGE + (new if ":" in new else f"{module}:{new}"))


def _alias_member(cls: type, old: str, new: str) -> None:
    """The alias looks `new` up on each use, so that it follows subclasses' overrides."""
    member = inspect.getattr_static(cls, new, None)

    def call(self: Any, *args: Any, **kwargs: Any) -> Any:
        return getattr(self, new)(*args, **kwargs)

    if isinstance(member, classmethod):
        setattr(cls, old, classmethod(functools.wraps(member.__func__)(call)))
    elif inspect.isfunction(member):
        setattr(cls, old, functools.wraps(member)(call))
    else:
        setattr(cls, old, property(lambda self: getattr(self, new), lambda self, value: setattr(self, new, value)))


def _accepting(function: Callable[..., Any], keywords: dict[str, str]) -> Callable[..., Any]:
    """`function`, taking its old keywords too. Its signature shows those, as the releases' did."""

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{keywords.get(name, name): value for name, value in kwargs.items()})

    signature, released = inspect.signature(function), {new: old for old, new in keywords.items()}
    parameters = [p.replace(name=released.get(p.name, p.name)) for p in signature.parameters.values()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call
