"""Long work: sharing it among ranks and threads, and showing that it goes on."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from tqdm import tqdm

from reeltune.common import console
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError

A = TypeVar("A")
B = TypeVar("B")


def thread_count() -> int:
    """This process's share of the cores. Decoding and hashing release the interpreter lock."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min(8, cores // int(os.environ.get("LOCAL_WORLD_SIZE", "1"))))


def ahead(function: Callable[[A], B], items: Iterable[A], threads: int) -> Iterator[B]:
    """`map`, in order, with at most `threads + 1` results waiting, so that memory stays bounded."""
    pool = ThreadPoolExecutor(threads)
    waiting: deque[Future[B]] = deque()
    try:
        for item in items:
            waiting.append(pool.submit(function, item))
            if len(waiting) > threads:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def progress(title: str, total: int, unit: str) -> tqdm:
    quiet = not total or not console.is_first_process()
    return tqdm(desc=title, total=total, unit=unit, disable=quiet, dynamic_ncols=True, mininterval=0.5)


def from_first_rank(world: World, work: Callable[[], A]) -> A:
    """One rank looks at the files, so the ranks cannot disagree about them. All end with its error."""
    if world.size == 1:
        return work()
    try:
        result: Any = work() if world.rank == 0 else None
    except UserError as error:
        result = error
    shared = world.gather_objects(result, "reading the data")[0]
    if isinstance(shared, UserError):
        raise shared
    return shared
