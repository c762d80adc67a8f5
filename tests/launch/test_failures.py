"""No failure loses work, trains on NaN or leaves a process waiting."""

import random
import signal
import time
from functools import partial

import pytest
import torch

from tests.launch import compare, faults
from tests.launch.matrix import LAYOUTS, RECIPES, slow

LORA, FULL, SINGLE, DDP = RECIPES["wan_lora"], RECIPES["wan_full"], LAYOUTS["single_gpu"], LAYOUTS["ddp"]
BARE = "--sample-every 0 --eval-every 0 --lr-schedule constant"


@pytest.fixture(scope="module")
def skipped_in_one_process(bench):
    output = bench.root / "skipped"
    bench.launch(LORA, output, flags=BARE, hook=partial(faults.poison, "loss", {2}, 0)).succeed()
    return output


@pytest.mark.parametrize(
    ("layout", "what", "precision"),
    [
        slow("ddp", "loss", "fp32"),
        ("fsdp2", "gradient", "fp32"),
        slow("zero2", "gradient", "bf16"),
        ("zero3", "loss", "bf16"),
        *(slow(layout, "gradient", "fp32") for layout in ("ddp", "fsdp1", "zero2", "zero3", "zero3_offload", "hsdp")),
        *(slow(layout, "loss", "bf16") for layout in ("fsdp2", "fsdp1", "zero2", "zero3_offload")),
        slow("zero3", "gradient", "bf16"),
    ],
)
def test_a_non_finite_update_on_one_rank_is_skipped_on_all(
    bench, tmp_path, skipped_in_one_process, layout, what, precision
):
    hook = partial(faults.poison, what, {2}, 1)
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], flags=f"{BARE} --precision {precision}", hook=hook).succeed()
    assert f"step 2: the {what} is not finite on" in launch.output
    assert_only_step_2_was_skipped(tmp_path, skipped_in_one_process, 1e-5 if precision == "fp32" else 0.05)


@pytest.mark.parametrize(
    ("layout", "what"),
    [
        ("fsdp2", "queries"),
        *(slow(layout, "queries") for layout in ("ddp", "ddp_4", "fsdp1", "zero2", "zero3")),
        *(slow(layout, "gradient") for layout in ("ddp", "zero3")),
    ],
)
def test_so_is_a_non_finite_gradient_on_one_rank_of_a_split_clip(bench, tmp_path, skipped_in_one_process, layout, what):
    hook = partial(faults.poison, what, {2}, LAYOUTS[layout].processes - 1)
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], sp=2, flags=BARE, hook=hook).succeed()
    assert "step 2: the gradient is not finite on" in launch.output
    assert_only_step_2_was_skipped(tmp_path, skipped_in_one_process, 1e-5)


def assert_only_step_2_was_skipped(output, reference, tolerance):
    assert [line.get("skipped", 0) for line in compare.metrics(output)] == [0, 1, 0]
    assert [compare.updates(path)["transformer"] for path in compare.checkpoints(output)] == [1, 1, 2]
    first, second, third = map(compare.state, compare.checkpoints(output))
    assert len(first) == 4  # weights, two moments and the average
    assert all(torch.equal(first[key], second[key]) and not torch.equal(second[key], third[key]) for key in first)

    key = "transformer", "exp_avg"  # nothing of the dropped gradients is left in the next update
    wanted = compare.state(compare.checkpoints(reference)[-1])[key]
    assert compare.distance(third[key], wanted, wanted) < tolerance


@pytest.mark.parametrize("layout", ["zero2", *map(slow, ("zero3", "zero3_offload", "fsdp2", "fsdp1", "ddp"))])
def test_a_non_finite_gradient_in_a_module_skips_the_transformer_too(bench, tmp_path, layout):
    launch = partial(bench.launch, RECIPES["plug_ins"], flags="--steps 4")  # its step 2 does not reach the head
    launch(tmp_path / "one", hook=partial(faults.poison, "loss", {3}, 0)).succeed()
    launch(tmp_path / "two", LAYOUTS[layout], hook=partial(faults.poison, "head", {3}, 1)).succeed()
    assert [line.get("skipped", 0) for line in compare.metrics(tmp_path / "two")] == [0, 0, 1, 0]
    _, before, skipped, after = map(compare.state, compare.checkpoints(tmp_path / "two"))
    assert all(torch.equal(before[key], skipped[key]) for key in before)
    wanted = compare.state(compare.checkpoints(tmp_path / "one")[-1])
    assert all(compare.distance(after[key], wanted[key], wanted[key]) < 1e-5 for key in wanted)


def test_three_in_a_row_end_the_run_naming_samples_and_timesteps(bench, tmp_path):
    hook = partial(faults.poison, "loss", {2, 3, 4}, 1)
    launch = bench.launch(LORA, tmp_path, DDP, flags=f"{BARE} --steps 9", hook=hook)
    assert launch.wait() == [1, 1]
    message = launch.output.split("error: 3 updates of transformer in a row were not finite")[1].splitlines()
    for step, line in enumerate(message[1:4], start=2):
        assert f"step {step}: the loss is not finite on" in line and line.count(".mp4") == 1 and "(timestep " in line
    assert "Traceback" not in launch.output
    assert all(values.isfinite().all() for values in compare.state(compare.checkpoints(tmp_path)[-1]).values())


@pytest.mark.parametrize(
    ("action", "wanted"),
    [
        (
            faults.stall,
            "no progress within --timeout 8 s: rank 0 in 'step 2, updating transformer'; rank 1 in 'step 2'",
        ),
        slow(partial(faults.send, signal.SIGSTOP), "rank 0 in 'step 2, updating transformer'"),
        slow(
            partial(faults.send, signal.SIGKILL), "lost contact with another process in 'step 2, updating transformer'"
        ),
        (faults.fail, "lost contact with another process in 'step 2, updating transformer'"),
        (faults.become_another_role, "rank 0 in 'step 2, updating transformer'; rank 1 in 'step 2, updating another"),
    ],
    ids=["stalls", "freezes", "dies", "raises", "branches"],
)
def test_when_one_rank_fails_the_other_ends_and_names_the_phase(bench, tmp_path, action, wanted):
    launch = bench.launch(LORA, tmp_path, DDP, flags=f"{BARE} --timeout 8", hook=partial(faults.at_step, 2, action, 1))
    launch.processes[0].join(90)
    code = launch.processes[0].exitcode
    launch.kill()
    assert code == 1 and wanted in launch.output, launch.output
    assert [path.name for path in compare.checkpoints(tmp_path)] == ["step-000001"]


@pytest.mark.exhaustive
def test_long_encodes_and_saves_do_not_trip_the_timeout(bench, tmp_path):
    bench.launch(
        LORA, tmp_path, DDP, flags=f"{BARE} --steps 1 --timeout 6", hook=partial(faults.slow_work, 7)
    ).succeed()


@pytest.mark.parametrize(("layout", "number"), [slow("single_gpu", signal.SIGINT), ("fsdp2", signal.SIGTERM)])
def test_a_signal_to_one_rank_saves_and_ends_all(bench, tmp_path, layout, number):
    layout, flags = LAYOUTS[layout], f"{BARE} --save-every 0"
    hook = partial(faults.at_step, 2, partial(faults.send, number), layout.processes - 1)
    launch = bench.launch(LORA, tmp_path, layout, flags=flags, hook=hook)
    assert launch.wait() == [128 + number] * layout.processes
    assert f"Stopped by {number.name} at step 2" in launch.output and "Traceback" not in launch.output
    assert [path.name for path in compare.checkpoints(tmp_path)] == ["step-000002"]
    assert compare.exported(tmp_path) and (tmp_path / "report.html").is_file()

    bench.launch(LORA, tmp_path, flags=flags).succeed()
    compare.assert_same_training(tmp_path, bench.reference(LORA, BARE))


@pytest.mark.parametrize(("layout", "victim"), [slow("single_gpu", 0), ("fsdp2", 1)])
def test_a_full_disk_leaves_the_last_checkpoint_intact(bench, tmp_path, layout, victim):
    hook = partial(faults.at_step, 2, faults.fill_the_disk, victim)
    launch = bench.launch(LORA, tmp_path, LAYOUTS[layout], flags=f"{BARE} --keep-checkpoints 1", hook=hook)
    assert set(launch.wait()) == {1}
    assert "Saving step 2 failed" in launch.output and "Traceback" not in launch.output
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-000001"]

    assert "Resuming from" in bench.launch(LORA, tmp_path, flags=BARE).succeed().output
    compare.assert_same_training(tmp_path, bench.reference(LORA, BARE))


def test_two_runs_cannot_share_a_folder(bench, tmp_path):
    first = bench.launch(LORA, tmp_path, flags=BARE, hook=partial(faults.at_step, 2, faults.stall, 0))
    try:
        while not (tmp_path / "lora").exists() and first.processes[0].is_alive():
            time.sleep(0.1)
        second = bench.launch(LORA, tmp_path, flags=BARE)
        assert second.wait() == [1]
        assert f"Another run (process {first.processes[0].pid} on" in second.output
    finally:
        first.kill()
    bench.launch(LORA, tmp_path, flags=BARE).succeed()  # the lock died with its holder


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("plug_ins", [("zero3", 1), ("ddp", 2), ("single_gpu", 1), ("fsdp2", 1)]),
        slow("wan_full", [("zero3", 1), ("fsdp1", 2), ("zero2", 1), ("fsdp2", 1)]),
        slow("wan_full", [("fsdp2", 2), ("zero3_offload", 1), ("hsdp", 1), ("single_gpu", 1)]),
        slow("wan_lora", [("single_gpu", 1), ("zero3", 2), ("ddp_4", 2), ("fsdp1", 1)]),
        slow("two_adapters", [("fsdp2", 1), ("zero2", 2), ("zero3", 1), ("ddp", 1)]),
    ],
    ids=lambda value: value if isinstance(value, str) else "-".join(layout for layout, _ in value),
)
def test_a_run_resumes_on_other_layouts(bench, tmp_path, name, route):
    for steps, (layout, sp) in enumerate(route, start=1):
        bench.launch(RECIPES[name], tmp_path, LAYOUTS[layout], sp, f"{BARE} --steps {steps}").succeed()
    compare.assert_same_training(tmp_path, bench.reference(RECIPES[name], f"{BARE} --steps 4"))


@pytest.mark.parametrize(
    "layout", [slow(name) for name in ("ddp", "fsdp2", "fsdp1", "zero2", "zero3", "zero3_offload")]
)
def test_six_steps_equal_three_and_three(bench, tmp_path, layout):
    for output, steps in (("whole", 6), ("cut", 3), ("cut", 6)):
        bench.launch(FULL, tmp_path / output, LAYOUTS[layout], flags=f"{BARE} --steps {steps}").succeed()
    compare.assert_identical(tmp_path / "cut", tmp_path / "whole")


@pytest.mark.parametrize(("layout", "kills"), [("single_gpu", 4), slow("single_gpu", 20), slow("fsdp2", 20)])
def test_kills_change_nothing(bench, tmp_path, layout, kills):
    layout, draws = LAYOUTS[layout], random.Random(0)
    flags = f"{BARE} --steps {2 * kills} --grad-accum 1 --keep-checkpoints 2"
    bench.launch(LORA, tmp_path / "calm", layout, flags=flags).succeed()

    output, reached, inside_a_save = tmp_path / "killed", [0], 0
    for kill in range(kills):
        victim = draws.randrange(layout.processes)
        # Up to about two steps and their saves. Rank 0 does most of the file operations.
        calls, files = 120_000 * layout.processes, 8 if victim else 200
        moment = (draws.randrange(calls), "calls") if kill % 2 else (draws.randrange(files), "files")
        launch = bench.launch(LORA, output, layout, flags=flags, hook=partial(faults.kill_after, *moment, victim))
        launch.processes[victim].join(120)
        code = launch.processes[victim].exitcode
        launch.kill()
        assert code == -signal.SIGKILL and "cannot be resumed" not in launch.output, launch.output
        reached.append(max((int(path.name[5:]) for path in compare.checkpoints(output)), default=0))
        inside_a_save += "killed inside a save" in launch.output
    print(f"checkpoints after each kill: {reached}; {inside_a_save} kills were inside a save")
    assert reached == sorted(reached) and reached[-1] >= kills // 4 and inside_a_save >= kills // 4

    assert "Resuming from" in bench.launch(LORA, output, layout, flags=flags).succeed().output
    compare.assert_identical(output, tmp_path / "calm")
    assert not any(output.glob("**/.draft-*"))
