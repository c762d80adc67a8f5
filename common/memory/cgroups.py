"""The memory limits of Linux control groups, versions 1 and 2, which containers and Slurm set."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

MEMBERSHIP, MOUNT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def free_bytes() -> Iterator[int]:
    """For each limited group that this process is in, directly or not, the bytes that it can still take.

    The file cache does not count as used, since the kernel drops it first.
    """
    for group in _groups():
        with suppress(OSError, ValueError, KeyError):  # the group is not visible here, or has no limit
            stat = {name: int(n) for name, n in map(str.split, (group / "memory.stat").read_text().splitlines())}
            if "hierarchical_memory_limit" in stat:  # version 1
                yield stat["hierarchical_memory_limit"] - stat["total_rss"] - stat.get("total_shmem", 0)
            else:
                yield int((group / "memory.max").read_text()) - stat["anon"] - stat.get("shmem", 0)


def _groups() -> Iterator[Path]:
    """Our groups and all their parents. In a container the path may be the host's, and our group is then the root."""
    with suppress(OSError):
        for line in MEMBERSHIP.read_text().splitlines():
            _, controllers, name = line.split(":", 2)
            if not controllers or "memory" in controllers.split(","):
                path = PurePosixPath(name.lstrip("/"))
                yield from (MOUNT / controllers / group for group in (path, *path.parents))
