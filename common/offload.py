"""Frozen weights that live in host memory and visit the GPU. They never change, so they are never copied back."""

import weakref
from collections.abc import Iterable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from reeltune.common.errors import UserError

_ALIGNMENT = 256  # bytes; matrix kernels are fastest on weights that start at such an address


class HostWeights:
    """Some frozen parameters, packed into one pinned buffer so that they travel in a single copy."""

    def __init__(self, parameters: Iterable[nn.Parameter], device: torch.device) -> None:
        self.parameters, self.device = list(parameters), device
        self.present = False
        self._arrival: torch.cuda.Event | None = None
        self._sizes = [-(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT for parameter in self.parameters]
        self.host = torch.empty(sum(self._sizes), dtype=torch.uint8)
        for parameter, place in zip(self.parameters, self._places(self.host), strict=True):
            parameter.data = place.copy_(parameter.detach())
        if device.type == "cuda" and self.parameters:
            self._pin()

    def fetch(self) -> None:
        """Start the copy to the device, beside whatever runs there. Call `wait` before reading the weights."""
        if self.present:
            return
        buffer = torch.empty_like(self.host, device=self.device)
        if self.device.type == "cuda":
            stream = _copy_stream(self.device)
            stream.wait_stream(torch.cuda.current_stream(self.device))  # the buffer's last user may still be running
            with torch.cuda.stream(stream):
                buffer.copy_(self.host, non_blocking=True)
            self._arrival = stream.record_event()
        else:
            buffer.copy_(self.host)
        self._point_at(buffer)

    def wait(self) -> None:
        """Make later work on the device wait for the copy. The host goes on."""
        if self._arrival is not None:
            torch.cuda.current_stream(self.device).wait_event(self._arrival)
            self._arrival = None

    def release(self) -> None:
        """Free the device's copy."""
        self.wait()
        self._point_at(self.host)

    def _point_at(self, buffer: Tensor) -> None:
        self.present = buffer is not self.host
        for parameter, place in zip(self.parameters, self._places(buffer), strict=True):
            parameter.data = place

    def _places(self, buffer: Tensor) -> list[Tensor]:
        parts = zip(self.parameters, buffer.split(self._sizes), strict=True)
        return [part[: like.nbytes].view(like.dtype).view(like.shape) for like, part in parts]

    def _pin(self) -> None:
        """In place: PyTorch's pinned allocator rounds up to a power of two, half as much again for a 14B block."""
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(self.host.data_ptr(), self.host.nbytes, 0)):
            raise UserError(
                f"Pinning host memory for the idle weights failed (CUDA error {code}). Free some memory, shard the "
                "model with FSDP or ZeRO-3, or train one expert with --sample-every 0."
            )
        weakref.finalize(self, _unpin, self.host, self.device).atexit = False


class Turns:
    """Models that share a device. Calling one sends the others' frozen weights away and brings its own.

    Each block waits only for its own weights, so the copy hides behind the first forward pass. Trained weights stay
    where they are. A model that was sent away before its backward pass comes back for it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._parts: dict[nn.Module, list[HostWeights]] = {}
        self._current: nn.Module | None = None

    def add(self, model: Any) -> None:
        """Park a loaded transformer's frozen weights on the host until it is called."""
        self.release()
        inside = {parameter for unit in model.units() for parameter in unit.parameters()}
        model.register_forward_pre_hook(lambda *_: self.bring(model))
        model.register_forward_hook(self._return_for_backward)
        self._parts[model] = [self._park(model, (p for p in model.parameters() if p not in inside))]
        self._parts[model] += [self._park(unit, unit.parameters()) for unit in model.units()]

    def bring(self, model: nn.Module) -> None:
        if model is not self._current:
            self.release()
            self._current = model
            for part in self._parts[model]:
                part.fetch()

    def release(self) -> None:
        """Leave no model's frozen weights on the device."""
        for part in self._parts[self._current] if self._current is not None else ():
            part.release()
        self._current = None

    def absent_bytes(self) -> int:
        """How much more of the device the largest model will take than parked weights take now."""
        sizes = {model: sum(part.host.nbytes for part in parts) for model, parts in self._parts.items()}
        return max(sizes.values(), default=0) - (0 if self._current is None else sizes[self._current])

    def _return_for_backward(self, model: nn.Module, inputs: Any, output: Tensor) -> None:
        def come_back(gradient: Tensor) -> None:
            self.bring(model)
            for part in self._parts[model]:
                part.wait()

        if output.requires_grad:
            output.register_hook(come_back)

    def _park(self, module: nn.Module, parameters: Iterable[nn.Parameter]) -> HostWeights:
        part = HostWeights((parameter for parameter in parameters if not parameter.requires_grad), self.device)
        module.register_forward_pre_hook(lambda *_: part.wait())
        return part


@cache
def _copy_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _unpin(host: Tensor, device: torch.device) -> None:
    _copy_stream(device).synchronize()
    torch.cuda.cudart().cudaHostUnregister(host.data_ptr())
