"""Tensors that wait in pinned host memory and visit the GPU: frozen weights, and activations kept for backward.

A tensor that is away keeps its identity and shape, and its storage shrinks to nothing. So autograd's references and
all views stay valid, and only reading it while it is away is an error. Copies run on a side stream.
"""

import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltune.common.errors import UserError
from reeltune.common.memory import devices

_WAYS_OUT = "Free some memory, choose a narrower --base-precision, or shard the model over several GPUs."
_ALIGNMENT = 256  # bytes; matrix kernels are fastest on weights that start at such an address


class PinnedBuffer:
    """Some storages on a device, and their copy on the host. They must not change once it is made."""

    def __init__(self, storages: Sequence[torch.UntypedStorage], host_buffer: Callable[[int], Tensor]) -> None:
        self.device, self.present = storages[0].device, True
        self._bytes = [torch.empty(0, dtype=torch.uint8, device=self.device).set_(storage) for storage in storages]
        sizes = [len(values) for values in self._bytes]
        self.nbytes = sum(sizes)
        self.host = host_buffer(self.nbytes)
        self._homes = self.host[: self.nbytes].split(sizes)
        self._copied: torch.cuda.Event | None = None
        self._copy(self._homes, self._bytes)

    def fetch(self) -> None:
        """Start the copy to the device, beside whatever runs there. Call `wait` before reading."""
        if not self.present:
            self.present = True
            for values in self._bytes:
                values.untyped_storage().resize_(len(values))
            self._copy(self._bytes, self._homes)

    def wait(self) -> None:
        """Make later work on the device wait for the last copy. The host goes on."""
        if self._copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self._copied)
            self._copied = None

    def release(self) -> None:
        """Free the device's copy. Nothing is copied back."""
        if self.present:
            self.wait()
            self.present = False
            for values in self._bytes:
                values.untyped_storage().resize_(0)

    def __del__(self) -> None:
        if getattr(self, "_copied", None) is not None:  # the allocator must not hand out what a copy still touches
            self.wait()

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        stream = _copy_stream(self.device)
        if stream is not None:  # the memory's writer, or its last user, may still be running
            stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = None if stream is None else stream.record_event()


class BlockOffloader:
    """Decides, as models run, which of their frozen weights are on the device.

    Streamed blocks come one ahead of their use, forward and backward, and leave after it. Of the models that take
    turns, the other blocks come when the model is called and stay until another is. Trained weights never move.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._parcels: dict[nn.Module, PinnedBuffer] = {}
        """By block, or by model for its weights outside the blocks."""
        self._unplanned: list[tuple[nn.Module, Any]] = []
        """The parts, each with its model, that were loaded onto the device and that `stream` has not placed yet."""
        self._takes_turns: dict[Any, bool] = {}
        self._streamed: set[nn.Module] = set()
        self._visiting: set[nn.Module] = set()

    def load(self, model: Any, takes_turns: bool = False, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Load a transformer block by block, leaving half of the device free until `stream` says what stays."""
        self._keep_only([])
        self._takes_turns[model] = takes_turns
        for part in (*model.block_list(), model):
            heartbeat()
            model.load_weights(self.device, part)
            self._unplanned.append((part, model))
            self.make_room()

    def make_room(self, coming: int = 0) -> None:
        """Send loaded weights to the host, the latest first, until `coming` more bytes leave half the device free."""
        while self._unplanned and devices.crowded(self.device, coming):
            self._park(*self._unplanned.pop())

    def stream(self, model: Any, count: int, *, takes_turns: bool = False) -> None:
        """From now on stream `count` evenly spaced blocks. Call it once for each loaded model, before any runs.

        The model takes turns if this call or `load` says so.
        """
        self._takes_turns[model] |= takes_turns
        self._unplanned = [(part, owner) for part, owner in self._unplanned if owner is not model]
        units = model.block_list()
        streamed = {units[index] for index in evenly(count, len(units))}
        self._streamed |= streamed
        for part in sorted((model, *units), key=lambda part: part not in streamed):  # make room before taking it
            if part in streamed or self._takes_turns[model]:
                self._park(part, model)
            elif parcel := self._parcels.pop(part, None):
                parcel.fetch()
                parcel.wait()
        if count or self._takes_turns[model]:
            for index, part in enumerate((model, *units), -1):
                part.register_forward_pre_hook(partial(self._visit, model, index, 1))
                part.register_forward_hook(partial(self._visit_in_backward, model, index % (len(units) + 1)))

    def absent_bytes(self) -> int:
        """How much more of the device the weights that come and go can take than they take now."""
        most = max((self._bytes(self._staying(model)) for model in self._takes_turns), default=0)
        window = 2 * max((self._bytes([unit]) for unit in self._streamed), default=0)
        return most + window - self._bytes(self._visiting)

    def _park(self, part: Any, model: Any) -> None:
        inside = {p for unit in model.block_list() for p in unit.parameters()} if part is model else set()
        frozen = [p for p in part.parameters() if not p.requires_grad and p not in inside]
        if frozen and part not in self._parcels:
            self._parcels[part] = PinnedBuffer([_pack(frozen)], partial(_pinned, device=self.device))
            self._parcels[part].release()

    def _staying(self, model: Any) -> list[nn.Module]:
        parts = (model, *model.block_list()) if self._takes_turns[model] else ()
        return [part for part in parts if part not in self._streamed]

    def _visit(self, model: Any, index: int, direction: int, *_: Any) -> None:
        """Block `index` is about to run. Outside their range, it is the model's own weights."""
        units = model.block_list()
        here = units[index] if 0 <= index < len(units) else model
        ahead = units[index + 1 :] if direction > 0 else units[:index][::-1]
        following = [unit for unit in ahead if unit in self._streamed][:1]
        # Streamed blocks go first in the queue of copies, since they are the next to hold up the work.
        self._keep_only([here, *following, *self._staying(model)])
        if here in self._parcels:
            self._parcels[here].wait()

    def _visit_in_backward(self, model: Any, index: int, module: nn.Module, inputs: Any, outputs: Any) -> None:
        before_backward(outputs, partial(self._visit, model, index, -1))

    def _keep_only(self, parts: list[nn.Module]) -> None:
        wanted = [part for part in parts if part in self._parcels]
        for part in self._visiting.difference(wanted):
            self._parcels[part].release()
        self._visiting = set(wanted)
        for part in wanted:
            self._parcels[part].fetch()

    def _bytes(self, parts: Iterable[nn.Module]) -> int:
        return sum(self._parcels[part].nbytes for part in parts if part in self._parcels)


class ActivationOffloader:
    """Blocks' kept activations. Each block's leave while the next runs, and return while the next runs backward."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._spare: list[Tensor] = []
        self._last: Callable[[], PinnedBuffer | None] = lambda: None

    def passed(self, outputs: Any, tensors: Iterable[Tensor]) -> None:
        """A block has made `outputs`, and `tensors` are idle until its backward pass. Every block reports here."""
        previous, parcel = self._last(), None
        if previous is not None:
            previous.release()
        if storages := {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors if x.numel()}:
            parcel = PinnedBuffer(list(storages.values()), self._host_buffer)
            weakref.finalize(parcel, self._spare.append, parcel.host)
        self._last = weakref.ref(parcel) if parcel else lambda: None
        if parcel or previous:
            before_backward(outputs, partial(self._bring_back, [parcel, previous]))

    def _bring_back(self, parcels: list[PinnedBuffer | None]) -> None:
        """The block's own parcel, which it needs now, and the one that is needed next."""
        self._last = lambda: None
        for parcel in filter(None, parcels):
            parcel.fetch()
        if parcels[0]:
            parcels[0].wait()
        parcels[:] = [None]  # the graph outlives its backward pass, and must not keep them

    def _host_buffer(self, size: int) -> Tensor:
        """Pinning is slow, so buffers are reused. One that is too small makes way, which bounds the pool."""
        self._spare.sort(key=len)
        for index, buffer in enumerate(self._spare):
            if len(buffer) >= size:
                return self._spare.pop(index)
        del self._spare[:1]
        return _pinned(size, self._device)


activation_offloader = cache(ActivationOffloader)
"""The one trail of a device. Backward passes run in the reverse order of forward passes, whatever the model."""


def evenly(count: int, blocks: int) -> list[int]:
    """Which blocks are streamed: spread out, so that each copy has the most time."""
    return [index * blocks // count for index in range(count)]


def before_backward(outputs: Tensor | Sequence[Tensor], action: Callable[[], None]) -> None:
    """Run `action` just before the backward pass enters whatever made `outputs`. It may run more than once."""
    for output in [outputs] if isinstance(outputs, Tensor) else outputs:
        if output.requires_grad:
            output.register_hook(lambda _: action())


def _pack(parameters: list[nn.Parameter]) -> torch.UntypedStorage:
    """Move parameters into one storage, so that they travel in a single copy."""
    sizes = [-(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=parameters[0].device)
    for parameter, place in zip(parameters, buffer.split(sizes), strict=True):
        parameter.data = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape).copy_(parameter)
    return buffer.untyped_storage()


def _pinned(size: int, device: torch.device) -> Tensor:
    """Pinned in place: PyTorch's pinned allocator rounds up to a power of two, half as much again for a 14B block."""
    if device.type == "cuda" and size > devices.host_free() - 2 * devices.GIB:  # or the system would kill the process
        raise UserError(f"The host has too little free memory for what the GPU cannot hold. {_WAYS_OUT}")
    host = torch.zeros(size, dtype=torch.uint8)  # on all cores; pinning untouched pages takes them one by one
    if device.type == "cuda":
        if code := int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), size, 0)):
            raise UserError(f"Pinning host memory failed (CUDA error {code}). {_WAYS_OUT}")
        weakref.finalize(host, _unpin, host.untyped_storage(), device).atexit = False
    return host


def _unpin(storage: torch.UntypedStorage, device: torch.device) -> None:
    _copy_stream(device).synchronize()
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None
