"""Finding the hooks that a user has put on modules. PyTorch has no public way, so its private tables are read here."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import nn
from torch.utils.hooks import RemovableHandle

_LIBRARIES = ("reeltune.", "torch.distributed.", "deepspeed.")
"""Offloading and sharding work through hooks too."""
_FSDP1_INNER = "_fsdp_wrapped_module"


class HookFinder:
    """A live view of the forward and backward hooks of some modules, cheap enough to ask in every pass."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        self._names: list[str] = []
        self._tables: list[dict[int, Callable[..., Any]]] = []
        self._empty_at = -1
        """PyTorch's count of all hooks ever registered, when the tables were last found empty."""
        for name, module in modules:
            self._tables += _tables(module)
            self._names += [name] * len(_tables(module))

    def any_hook(self) -> bool:
        """Whether there is a hook now, a user's or a library's."""
        if self._empty_at != RemovableHandle.next_id:
            if any(self._tables):
                return True
            self._empty_at = RemovableHandle.next_id
        return False

    def user_hooked(self) -> list[str]:
        """The names of the modules that have a user's hook now."""
        if not self.any_hook():
            return []
        pairs = zip(self._names, self._tables, strict=True)
        return [name for name, table in pairs if table and any(map(_is_users, table.values()))]


def has_user_hook(module: nn.Module) -> bool:
    """Whether a user has hooked `module`, or the module inside it if it is FSDP1's wrapper."""
    modules = {module, getattr(module, _FSDP1_INNER, module)}
    return any(_is_users(hook) for each in modules for table in _tables(each) for hook in table.values())


def unwrapped_name(name: str) -> str:
    """A module's name without FSDP1's wrappers."""
    return name.replace(f".{_FSDP1_INNER}", "")


def _tables(module: nn.Module) -> list[dict[int, Callable[..., Any]]]:
    return [module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks]


def _is_users(hook: Callable[..., Any]) -> bool:
    while isinstance(hook, partial):
        hook = hook.func
    return not (getattr(hook, "__module__", None) or "").startswith(_LIBRARIES)
