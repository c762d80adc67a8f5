"""The real `accelerate launch`. Each process pays for its own imports, so there are few of these."""

import signal
import time
from pathlib import Path

import pytest

from tests.launch import compare, rank
from tests.launch.harness import CONFIGS, accelerate_launch, launcher_arguments, read_held
from tests.launch.matrix import LAYOUTS, RECIPES

LORA = RECIPES["wan_lora"]


def finish(process):
    try:
        return process.communicate(timeout=400)[0]
    finally:
        process.terminate()  # the launcher passes it on to its ranks


def test_ddp_yaml_gives_two_connected_cpu_ranks_with_no_patch(bench, tmp_path):
    process = accelerate_launch(
        launcher_arguments(LAYOUTS["ddp"]), bench.argv(LORA, tmp_path, LAYOUTS["ddp"]), tmp_path
    )
    output = finish(process)
    assert process.returncode == 0, output
    assert output.count("2 x CPU; data parallel; fp32; global batch 4") == 1
    compare.assert_same_training(tmp_path, bench.reference(LORA))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["single_gpu", "fsdp2", "hsdp", "fsdp1", "zero3"])
def test_shipped_configs(bench, tmp_path, name):
    layout, sp = LAYOUTS[name], min(2, LAYOUTS[name].processes)
    argv = [Path(rank.__file__), *bench.argv(LORA, tmp_path / "run", layout, sp)]
    process = accelerate_launch(launcher_arguments(layout), argv, tmp_path)
    output = finish(process)
    assert process.returncode == 0, output
    compare.assert_layout(read_held(tmp_path), layout, sp, full=False)
    compare.assert_same_training(tmp_path / "run", bench.reference(LORA))


@pytest.mark.exhaustive
def test_multi_node_yaml_joins_two_launchers(bench, tmp_path):
    layout = LAYOUTS["multi_node"]
    shared, argv = launcher_arguments(layout), [Path(rank.__file__), *bench.argv(LORA, tmp_path / "run", layout)]
    machines = [accelerate_launch([*shared, "--machine_rank", index], argv, tmp_path) for index in range(2)]
    outputs = [finish(machine) for machine in machines]
    assert [machine.returncode for machine in machines] == [0, 0], outputs
    compare.assert_layout(read_held(tmp_path), layout, 1, full=False)
    compare.assert_same_training(tmp_path / "run", bench.reference(LORA))


@pytest.mark.exhaustive
def test_sigterm_to_the_launcher_saves(bench, tmp_path):
    argv = bench.argv(LORA, tmp_path, LAYOUTS["ddp"], flags="--steps 100000 --save-every 0 --sample-every 0")
    process = accelerate_launch(launcher_arguments(LAYOUTS["ddp"]), argv, tmp_path)
    log = tmp_path / "metrics.jsonl"
    while process.poll() is None and not (log.exists() and log.read_text()):
        time.sleep(0.2)
    process.send_signal(signal.SIGTERM)
    output = finish(process)
    assert "Stopped by SIGTERM" in output, output
    [checkpoint] = compare.checkpoints(tmp_path)
    assert compare.updates(checkpoint) == {"transformer": len(compare.metrics(tmp_path))}


@pytest.mark.exhaustive
def test_processes_that_the_launcher_drops_are_an_error(bench, tmp_path):
    launcher = ["--quiet", "--config_file", CONFIGS / "single_gpu.yaml", "--num_processes", 2]
    process = accelerate_launch(launcher, bench.argv(LORA, tmp_path), tmp_path)
    output = finish(process)
    assert process.returncode == 1 and "accelerate started one" in output and "Traceback" not in output, output
