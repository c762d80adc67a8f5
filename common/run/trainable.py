"""Which of a model's parameters a role trains, and the checks of a model that `Run.train` makes first."""

import re
from collections.abc import Iterable, Mapping
from itertools import chain

from torch import nn

from reeltune.common.errors import UserError
from reeltune.common.models.transformer import Transformer

Shapes = dict[str, tuple[int, ...]]

_ADAPTER = re.compile(r"\.lora_[AB]\.([^.]+)\.")


def of_transformer(role: str, model: Transformer, adapter: str | None, first_role: bool) -> Shapes:
    """The trainable weights of `adapter`, or all. The first role on a model also gets those of no adapter."""
    owners = (adapter, None) if first_role else (adapter,)
    shapes = {name: shape for name, shape in _trainable(model).items() if not adapter or _adapter_of(name) in owners}
    if not shapes:
        raise UserError(f"{role} has nothing to train: no trainable parameter belongs to the adapter {adapter}.")
    return shapes


def of_module(role: str, module: nn.Module) -> Shapes:
    """The trainable weights of a plain module."""
    if not re.fullmatch(r"\w[\w.-]*", role):
        raise UserError(f"A module's name is also its file's, so '{role}' may have only letters, digits, _, . and -.")
    if not (shapes := _trainable(module)):
        raise UserError(f"{role} has no parameter that requires a gradient. For a fixed module, use run.frozen.")
    return shapes


def exported_adapters(model: Transformer, trained: Iterable[str]) -> tuple[str, ...]:
    """The adapters in the export of a role that trains these parameters: all but those that other roles train."""
    others = set(map(_adapter_of, _trainable(model))) - set(map(_adapter_of, trained))
    return tuple(adapter for adapter in model.adapters if adapter not in others)


def check_transformer(role: str, model: Transformer) -> None:
    """Refuse a transformer to which a module was attached as an attribute: no weight file has a place for it."""
    if attached := model.attached_parameters():
        owner = attached[0].rpartition(".")[0] or attached[0]
        raise UserError(
            f"{owner} was attached to {role}, but is neither part of its architecture nor a LoRA, so it could not be "
            f'exported. Train it beside the transformer: `extra = run.train("name", module)`, call `extra.model`, '
            "and pass `also=[extra]` to `update`."
        )


def check_module(role: str, module: nn.Module, trained_by: Mapping[nn.Parameter, str]) -> None:
    """Refuse a plain module that cannot be replicated as it is, or that has weights which another role trains."""
    if not isinstance(module, nn.Module):
        raise UserError(f"{role} must be a torch.nn.Module, not a {type(module).__name__}.")
    if any(isinstance(child, Transformer) for child in module.modules()):
        raise UserError(f"{role} contains a transformer. Pass each to the run by itself, and call both in the loss.")
    if any(x.is_meta or nn.parameter.is_lazy(x) for x in chain(module.parameters(), module.buffers())):
        raise UserError(f"{role} has lazy or meta weights. Give them values first, such as by calling a lazy module.")
    for name, parameter in module.named_parameters():
        if other := trained_by.get(parameter):
            raise UserError(
                f"{role} shares {name} with {other}, which trains it. Put both in one module, such as an "
                "nn.ModuleDict, or use a copy.deepcopy."
            )


def _trainable(model: nn.Module) -> Shapes:
    return {name: tuple(p.shape) for name, p in model.named_parameters() if p.requires_grad}


def _adapter_of(name: str) -> str | None:
    match = _ADAPTER.search(name)
    return match[1] if match else None
