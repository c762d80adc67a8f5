"""Faults to plant in a rank before its recipe starts. Pass one as `hook=partial(fault, ...)`."""

import itertools
import math
import os
import resource
import signal
import sys
import time
import traceback

from reeltune.common.models.wan.block import WanBlock
from reeltune.common.run import Role, Run, checkpoints


def before(owner, name, action):
    """Call `action` with the same arguments ahead of each `owner.name`."""
    original = getattr(owner, name)

    def patched(*args, **kwargs):
        action(*args, **kwargs)
        return original(*args, **kwargs)

    setattr(owner, name, patched)


def without_probe(monkeypatch):
    """Make runs skip the memory probe, for tests that count what the loop does."""
    monkeypatch.setattr(Run, "_probe_memory", lambda run, clips, steps: ())


def at_step(step, action, victim, rank):
    def maybe_act(role, now, losses, also=(), **options):
        if now == step and not role.probing:
            action(role)

    if rank == victim:
        before(Role, "update", maybe_act)


def send(number, role):
    os.kill(os.getpid(), number)


def stall(role):
    time.sleep(3600)


def fail(role):
    raise ZeroDivisionError("planted")


def become_another_role(role):
    role.name = "another role"


def fill_the_disk(role):
    """From here on, the system refuses to let any file pass 20 kB. That is less than a checkpoint's state."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def poison(what, steps, victim, rank):
    """Make one thing of the first micro-batch non-finite: its loss, its gradient, or the head's gradient alone.

    `queries` is the gradient of this rank's queries in the first block, which no all-to-all passes on to another rank.
    """
    update, normed = Role.update, WanBlock._normed

    def poison_first_queries(block, *args):
        WanBlock._normed = normed
        queries = normed(block, *args)
        queries.register_hook(lambda grad: grad * math.nan)
        return queries

    def corrupt(index, loss):
        if index == 0 and what == "gradient":
            loss.value.register_hook(lambda grad: grad * math.nan)
        return loss._replace(value=loss.value + math.inf) if index == 0 and what == "loss" else loss

    def poisoned(role, step, losses, also=(), **options):
        if step not in steps:
            return update(role, step, losses, also, **options)
        if what == "queries":
            WanBlock._normed = poison_first_queries
        if what == "head":
            with next(also[-1].model.parameters()).register_hook(lambda grad: grad * math.nan):
                return update(role, step, losses, also, **options)
        return update(role, step, itertools.starmap(corrupt, enumerate(losses)), also, **options)

    if rank == victim:
        Role.update = poisoned


def slow_work(seconds, rank):
    """Rank 0 spends `seconds` on encoding, in small parts, and on each of writing a checkpoint and its export."""
    from reeltune.common import data
    from reeltune.common.weights import export

    def work_slowly(world):
        for _ in range(int(seconds * 4)):
            time.sleep(0.25)
            world.heartbeat("slow work")

    if rank == 0:
        before(data, "prepare", lambda cfg, encoder, world: work_slowly(world))
        before(checkpoints, "write_tensors", lambda folder, stem, tensors, world, phase: work_slowly(world))
        before(export, "write", lambda *args, **kwargs: time.sleep(seconds))


def kill_after(count, what, victim, rank):
    """SIGKILL at the `count`-th function call after the resume starts, or file operation after a save starts."""
    events = itertools.count()

    def tick(*args):
        if next(events) == count:
            callers = [frame.f_code.co_qualname for frame, _ in traceback.walk_stack(sys._getframe())]
            os.write(2, b"killed inside a save\n" if "Run.save" in callers else b"killed\n")
            os.kill(os.getpid(), signal.SIGKILL)

    def audit(event, args):
        if armed and event.startswith(("open", "os.", "shutil.")) and event != "os.kill":
            tick()

    armed = []
    if rank == victim and what == "calls":
        before(Run, "steps", lambda *args, **kwargs: sys.setprofile(tick))
    elif rank == victim:
        sys.addaudithook(audit)
        before(Run, "save", lambda run, step: armed.append(step))
