"""Earlier names of the distributed code, the run and its checkpoints."""

MODULES: dict[str, str] = {
    "parallel": "distributed.world",
    "sequence": "distributed.sequence",
    "watchdog": "distributed.watchdog",
    "run.startup": "distributed.startup",
    "run.backend": "distributed.backend",
    "run.fsdp": "distributed.fsdp",
    "run.zero": "distributed.zero",
    "run.logbook": "run.metrics",
}
NAMES: dict[str, dict[str, str]] = {
    "run.metrics": {"Logbook": "MetricsLogger"},
}
MEMBERS: dict[str, dict[str, str]] = {
    "distributed.world:World": {"alive": "heartbeat", "unhurried": "no_timeout"},
    "run.run:Run": {"rehearsing": "probing"},
    "run.role:Role": {"rehearsing": "probing"},
}
KEYWORDS: dict[str, dict[str, str]] = {
    "run.run:Run.steps": {"rehearse": "probe_steps"},
    "run.run:Run.keep": {"holder": "stateful"},
}
