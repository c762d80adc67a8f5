"""Reading a command line that starts a script, as accelerate and the script themselves read it."""

import runpy
import sys
from pathlib import Path
from typing import NamedTuple
from unittest import mock

from reeltune.common.run import cli

ROOT = Path(__file__).parents[2]


class Start(NamedTuple):
    script: str
    flags: list[str]
    processes: int = 1

    def config(self):
        parsed = []
        with mock.patch("reeltune.common.run.launch", lambda _, config: parsed.append(cli.parse(config, self.flags))):
            self.run()
        return parsed[0]

    def run(self, *more):
        """In this process, as a program. Later flags override earlier ones."""
        with mock.patch.object(sys, "argv", [self.script, *self.flags, *map(str, more)]):
            runpy.run_path(self.script, run_name="__main__")


def read(words):
    """`words` are `python SCRIPT ...` or `accelerate launch ...`."""
    if words[0] == "python":
        return Start(words[1], words[2:])
    from accelerate.commands import launch

    assert words[:2] == ["accelerate", "launch"]
    arguments = launch.launch_command_parser().parse_args(words[2:])
    if arguments.config_file:  # without one, it would read the user's own
        arguments = launch._validate_launch_command(arguments)[0]
    start = Start(arguments.training_script, arguments.training_script_args, arguments.num_processes or 1)
    if arguments.use_parallelism_config:
        groups = arguments.parallelism_config_dp_replicate_size * arguments.parallelism_config_dp_shard_size
        assert groups == start.processes, "the replicas and shards do not make up --num_processes"
    return start
