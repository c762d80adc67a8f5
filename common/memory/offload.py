"""Offloading to pinned host memory: of frozen weights block by block, and of activations saved for backward.

An offloaded tensor keeps its identity and shape, and its storage is resized to zero. So autograd's references and all
views stay valid, and only reading it while it is offloaded is an error. Copies run on a side stream.
"""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from reeltune.common import console
from reeltune.common.errors import UserError
from reeltune.common.memory import devices

_ADVICE = "Free some memory, choose a narrower --base-precision, or shard the model over several GPUs."
_ALIGNMENT = 256  # bytes; matrix kernels are fastest on weights that start at such an address


class PinnedBuffer:
    """A copy in pinned host memory of some storages on a device. They must not change once it is made."""

    def __init__(self, storages: Sequence[torch.UntypedStorage], allocate: Callable[[int], Tensor]) -> None:
        self.device, self.on_device = storages[0].device, True
        self._device_bytes = [torch.empty(0, dtype=torch.uint8, device=self.device).set_(s) for s in storages]
        sizes = [len(values) for values in self._device_bytes]
        self.nbytes = sum(sizes)
        self.host = allocate(self.nbytes)
        self._host_bytes = self.host[: self.nbytes].split(sizes)
        self._copied: torch.cuda.Event | None = None
        self._copy(self._host_bytes, self._device_bytes)

    def prefetch(self) -> None:
        """Start the copy to the device, overlapped with whatever runs there. Call `wait` before reading."""
        if not self.on_device:
            self.on_device = True
            for values in self._device_bytes:
                values.untyped_storage().resize_(len(values))
            self._copy(self._device_bytes, self._host_bytes)

    def wait(self) -> None:
        """Make the current stream wait for the last copy. The host does not block."""
        if self._copied is not None:
            torch.cuda.current_stream(self.device).wait_event(self._copied)
            self._copied = None

    def release(self) -> None:
        """Free the storages on the device. Nothing is copied back."""
        if self.on_device:
            self.wait()
            self.on_device = False
            for values in self._device_bytes:
                values.untyped_storage().resize_(0)

    def __del__(self) -> None:
        if getattr(self, "_copied", None) is not None:  # the allocator must not hand out what a copy still touches
            self.wait()

    def _copy(self, targets: Sequence[Tensor], sources: Sequence[Tensor]) -> None:
        stream = _copy_stream(self.device)
        if stream is not None:  # the kernel that writes this memory, or its last user, may still be running
            stream.wait_stream(torch.cuda.current_stream(self.device))
        with torch.cuda.stream(stream):
            for target, source in zip(targets, sources, strict=True):
                target.copy_(source, non_blocking=True)
        self._copied = None if stream is None else stream.record_event()


class BlockOffloader:
    """Moves models' frozen weights between host and device as the models run. Trained weights never move.

    A streamed block is prefetched one block ahead of its use, in the forward and the backward pass, and freed after it.
    Models that take turns, such as two experts, are swapped whole: only the one that was called last is on the device.

    A model needs `block_list` and `load_weights`. Its parts are its blocks and, standing for the weights outside them,
    the model itself.
    """

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self._buffers: dict[nn.Module, PinnedBuffer] = {}
        """By part, for those that are offloaded."""
        self._unplanned: list[tuple[nn.Module, Any]] = []
        """The parts, each with its model, that are on the device and that `stream` has not decided about yet."""
        self._takes_turns: dict[Any, bool] = {}
        self._streamed: set[nn.Module] = set()
        self._fetched: set[nn.Module] = set()

    def load(self, model: Any, takes_turns: bool = False, heartbeat: Callable[[], None] = lambda: None) -> None:
        """Load a transformer block by block, leaving half of the device free until `stream` says what stays there."""
        self._fetch_only([])
        self._takes_turns[model] = takes_turns
        for part in (*model.block_list(), model):
            heartbeat()
            model.load_weights(self.device, part)
            self._unplanned.append((part, model))
            self.make_room()

    def make_room(self, coming: int = 0) -> None:
        """Offload loaded weights, the latest first, until `coming` more bytes would leave half of the device free."""
        while self._unplanned and devices.crowded(self.device, coming):
            self._offload(*self._unplanned.pop())

    def stream(self, model: Any, count: int, *, takes_turns: bool = False) -> None:
        """From now on stream `count` evenly spaced blocks. Call it once for each loaded model, before any runs.

        The model takes turns if this call or `load` says so.
        """
        self._takes_turns[model] |= takes_turns
        self._unplanned = [(part, owner) for part, owner in self._unplanned if owner is not model]
        blocks = model.block_list()
        streamed = {blocks[index] for index in streamed_indices(count, len(blocks))}
        self._streamed |= streamed
        for part in sorted((model, *blocks), key=lambda part: part not in streamed):  # free memory before taking any
            if part in streamed or self._takes_turns[model]:
                self._offload(part, model)
            elif buffer := self._buffers.pop(part, None):
                buffer.prefetch()
                buffer.wait()
        if count or self._takes_turns[model]:
            # The weights outside the blocks are needed first in both directions: at index -1, and after the last block.
            for index, part in enumerate((model, *blocks), -1):
                backward_index = len(blocks) if part is model else index
                part.register_forward_pre_hook(partial(self._before_part, model, index, 1))
                part.register_forward_hook(partial(self._hook_backward, model, backward_index))

    def absent_bytes(self) -> int:
        """How much more device memory the offloaded weights can take than they take now."""
        swapped = max((self._bytes(self._swapped_parts(model)) for model in self._takes_turns), default=0)
        streamed = 2 * max((self._bytes([block]) for block in self._streamed), default=0)
        return swapped + streamed - self._bytes(self._fetched)

    def _offload(self, part: Any, model: Any) -> None:
        in_blocks = {p for block in model.block_list() for p in block.parameters()} if part is model else set()
        frozen = [p for p in part.parameters() if not p.requires_grad and p not in in_blocks]
        if frozen and part not in self._buffers:
            self._buffers[part] = PinnedBuffer([_pack(frozen)], partial(_pinned, device=self.device))
            self._buffers[part].release()

    def _swapped_parts(self, model: Any) -> list[nn.Module]:
        """The parts that are on the device for as long as it is this model's turn."""
        parts = (model, *model.block_list()) if self._takes_turns[model] else ()
        return [part for part in parts if part not in self._streamed]

    def _before_part(self, model: Any, index: int, direction: int, *_: Any) -> None:
        """Fetch block `index`, which is about to run, and prefetch the next. Any other index means the model itself."""
        blocks = model.block_list()
        current = blocks[index] if 0 <= index < len(blocks) else model
        ahead = blocks[index + 1 :] if direction > 0 else blocks[:index][::-1]
        following = [block for block in ahead if block in self._streamed][:1]
        # Streamed blocks go first in the queue of copies, since they are the next to hold up the work.
        self._fetch_only([current, *following, *self._swapped_parts(model)])
        if current in self._buffers:
            self._buffers[current].wait()

    def _hook_backward(self, model: Any, index: int, module: nn.Module, inputs: Any, outputs: Any) -> None:
        _before_backward(outputs, partial(self._before_part, model, index, -1))

    def _fetch_only(self, parts: list[nn.Module]) -> None:
        wanted = [part for part in parts if part in self._buffers]
        for part in self._fetched.difference(wanted):
            self._buffers[part].release()
        self._fetched = set(wanted)
        for part in wanted:
            self._buffers[part].prefetch()

    def _bytes(self, parts: Iterable[nn.Module]) -> int:
        return sum(self._buffers[part].nbytes for part in parts if part in self._buffers)


class ActivationOffloader:
    """Offloads each block's saved activations while the next block runs, and prefetches them in the backward pass."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._free_buffers: list[Tensor] = []
        self._previous: Callable[[], PinnedBuffer | None] = lambda: None

    def after_block(self, outputs: Any, tensors: Iterable[Tensor]) -> None:
        """Offload `tensors` until the backward pass reaches `outputs`. Every checkpointed block must call this."""
        previous, buffer = self._previous(), None
        if previous is not None:
            previous.release()
        if storages := {x.untyped_storage().data_ptr(): x.untyped_storage() for x in tensors if x.numel()}:
            buffer = PinnedBuffer(list(storages.values()), self._allocate)
            weakref.finalize(buffer, self._free_buffers.append, buffer.host)
        self._previous = weakref.ref(buffer) if buffer else lambda: None
        if buffer or previous:
            _before_backward(outputs, partial(self._fetch, [buffer, previous]))

    def _fetch(self, buffers: list[PinnedBuffer | None]) -> None:
        """Fetch a block's own buffer, which it needs now, and prefetch the buffer of the block before it."""
        self._previous = lambda: None
        for buffer in filter(None, buffers):
            buffer.prefetch()
        if buffers[0]:
            buffers[0].wait()
        buffers[:] = [None]  # autograd's graph outlives its backward pass, and must not keep them

    def _allocate(self, size: int) -> Tensor:
        """Pinning is slow, so buffers are reused. A new one replaces one that is too small, which bounds the pool."""
        self._free_buffers.sort(key=len)
        for index, buffer in enumerate(self._free_buffers):
            if len(buffer) >= size:
                return self._free_buffers.pop(index)
        del self._free_buffers[:1]
        return _pinned(size, self._device)


activation_offloader = cache(ActivationOffloader)
"""A device's one offloader. All models share it, since backward passes run in the reverse order of forward passes."""


def streamed_indices(count: int, blocks: int) -> list[int]:
    """Which `count` blocks to stream. They are evenly spaced, so that each copy has the most time."""
    return [index * blocks // count for index in range(count)]


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors in any nesting of tuples, lists and mappings."""
    if isinstance(value, Tensor):
        return [value]
    items = value.values() if isinstance(value, Mapping) else value if isinstance(value, tuple | list) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def _before_backward(outputs: Any, action: Callable[[], None]) -> None:
    """Run `action` just before the backward pass enters whatever made `outputs`. It may run more than once."""
    for output in tensors_in(outputs):
        if output.requires_grad:
            output.register_hook(lambda _: action())


def _pack(parameters: list[nn.Parameter]) -> torch.UntypedStorage:
    """Move parameters into one storage, so that a single copy moves them all."""
    sizes = [-(-parameter.nbytes // _ALIGNMENT) * _ALIGNMENT for parameter in parameters]
    buffer = torch.empty(sum(sizes), dtype=torch.uint8, device=parameters[0].device)
    for parameter, place in zip(parameters, buffer.split(sizes), strict=True):
        parameter.data = place[: parameter.nbytes].view(parameter.dtype).view(parameter.shape).copy_(parameter)
    return buffer.untyped_storage()


def _pinned(size: int, device: torch.device) -> Tensor:
    """Host bytes, pinned in place. PyTorch's pinned allocator rounds up to a power of two: 50% more for a 14B block."""
    if device.type == "cuda" and size > devices.host_free() - 2 * devices.GIB:  # or the system would kill the process
        raise UserError(f"The host has too little free memory for what the GPU cannot hold. {_ADVICE}")
    host = torch.zeros(size, dtype=torch.uint8)  # touches the pages on all cores; pinning would do it one by one
    if device.type == "cuda":
        _pinner(device).pin(host)
    return host


class _Pinner:
    """Pins host tensors until the system refuses, as WSL2 may at about 1 GiB. From then on none is pinned."""

    def __init__(self, device: torch.device) -> None:
        self._device, self._refused = device, False
        self._unpinners: list[weakref.finalize] = []

    def pin(self, host: Tensor) -> None:
        if self._refused:
            return
        if not (code := int(torch.cuda.cudart().cudaHostRegister(host.data_ptr(), len(host), 0))):
            self._unpinners = [unpin for unpin in self._unpinners if unpin.alive]
            self._unpinners.append(weakref.finalize(host, _unpin, host.untyped_storage(), self._device))
            self._unpinners[-1].atexit = False
            return
        self._refused = True
        with suppress(RuntimeError):  # CUDA would report the error again after the next kernel
            torch.ones(1, device=self._device)
        for unpin in self._unpinners:  # batches need a little pinned memory too
            unpin()
        console.warn(
            f"The system pins no more host memory (CUDA error {code}). Offloading goes on without, which is slower. "
            "A narrower --base-precision offloads less."
        )


_pinner = cache(_Pinner)


def _unpin(storage: torch.UntypedStorage, device: torch.device) -> None:
    _copy_stream(device).synchronize()
    torch.cuda.cudart().cudaHostUnregister(storage.data_ptr())


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.cuda.Stream(device) if device.type == "cuda" else None
