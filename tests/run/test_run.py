"""The run folder, through the LoRA recipe in one process."""

import json
import runpy
import shutil
from unittest import mock

import pytest
import torch
import yaml

from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.transformer import Transformer
from reeltune.common.run import Loss, Role, Run, TrainConfig, cli
from reeltune.common.run.finished import read_run
from reeltune.common.weights import lora_files
from tests import tiny
from tests.launch import compare
from tests.launch.matrix import HERE, slow


def files_of(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def names(folder):
    return sorted(path.name for path in folder.iterdir())


@pytest.fixture
def prompts(tmp_path):
    rows = [{"caption": caption, "num_inference_steps": 2} for caption in ("a red ball", "a blue ball")]
    (tmp_path / "prompts.json").write_text(json.dumps({"data": rows}))
    return tmp_path / "prompts.json"


def test_the_folder_of_a_run(train, prompts, capsys):
    run = train(f"--steps 5 --eval-every 2 --sample-every 5 --save-every 1 --keep-checkpoints 2 --prompts {prompts}")
    output = capsys.readouterr().out
    assert "wan_lora: 1 x " in output and "; no sharding; " in output and "attention " in output
    assert output.splitlines()[-1].endswith(str(run / "report.html")) and (run / "report.html").is_file()

    lines = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines] == [1, 2, 3, 4, 5]
    assert all(line.keys() >= {"loss", "grad_norm", "lr", "seconds", "memory_gib"} for line in lines)
    assert [line["step"] for line in lines if "train_clips_loss" in line] == [2, 4, 5]
    assert json.loads((run / "metrics_step0.json").read_text())["train_clips_loss"] > lines[-1]["train_clips_loss"]

    assert names(run / "checkpoints") == ["step-000004", "step-000005"]
    assert names(run / "samples") == ["step-000000", "step-000005"]
    assert names(run / "samples" / "step-000005") == ["00.mp4", "00.txt", "01.mp4", "01.txt"]
    assert (run / "samples" / "step-000005" / "01.txt").read_text() == "a blue ball"
    for name in ("pytorch_lora_weights.safetensors", "comfyui.safetensors"):
        assert (run / "lora" / name).read_bytes() == (run / "checkpoints/step-000005/lora" / name).read_bytes()


@pytest.mark.parametrize(
    "more", ["--ema-decay 0.5 --warmup-steps 4 --caption-dropout 0.3", slow("--full --grad-accum 3")]
)
def test_six_steps_equal_three_and_three(train, wan_lora, tmp_path, more):
    whole = train(f"{more} --steps 6 --output {tmp_path / 'whole'}")
    cut = train(f"{more} --steps 3")
    with (cut / "metrics.jsonl").open("a") as file:
        file.write('{"step": 4, "loss": 9}\n{"step": 5, "lo')  # a killed run got further than its checkpoint
    wan_lora["main"](cli.parse(wan_lora["Config"], ["--config", str(cut / "config.yaml"), "--steps", "6"]))
    compare.assert_identical(cut, whole)


def test_exports_hold_the_moving_average(train):
    run = train("--ema-decay 0.9 --steps 3")
    state, exported = compare.state(compare.checkpoints(run)[-1]), compare.exported(run)
    values = torch.cat([v.flatten() for (file, _), v in exported.items() if "comfyui" not in file]).sort().values
    assert torch.equal(values, state["transformer", "ema"].sort().values)
    assert not torch.equal(values, state["transformer", "weight"].sort().values)


def test_a_finished_run_is_left_as_it_is(train, capsys):
    run = train()
    before = files_of(run / "checkpoints") | files_of(run / "lora")
    shutil.rmtree(run / "lora")  # as after a kill between saving and publishing
    train()
    assert "done 2 steps already" in capsys.readouterr().out
    assert files_of(run / "checkpoints") | files_of(run / "lora") == before and len(compare.metrics(run)) == 2


def test_another_runs_checkpoint_is_refused_before_anything_is_touched(train, wan_folders, monkeypatch):
    run = train()
    before = files_of(run)
    monkeypatch.setattr(Transformer, "load_weights", None)
    for more, field in {
        "--rank 2": "--rank is 4, not 2",
        "--alpha 1": "--alpha is 4, not 1",
        "--seed 1": "--seed is 0, not 1",
        "--full": "--full is False, not True",
        "--lora-targets to_q": "--lora-targets",
        "--grad-accum 2": "global batch is 1, not 2",
        f"--model {wan_folders('ti2v')}": "--model",
    }.items():
        with pytest.raises(UserError, match=f"belongs to another run: its {field}"):
            train(more)
    with pytest.raises(UserError, match="its recipe is wan_lora, not two_roles"):
        train(recipe=runpy.run_path(str(HERE / "two_roles.py")))
    assert files_of(run) == before


def test_changed_data_and_rate_continue_with_one_line(train, tmp_path, capsys):
    train("--batch-size 2")
    train("--steps 3 --grad-accum 2 --save-every 7 --memory-gb 5")
    assert "Changed" not in capsys.readouterr().out
    run = train(f"--steps 4 --grad-accum 2 --lr 0.5 --data {tiny.clip_folder(tmp_path / 'other', count=2)}")
    [line] = [line for line in capsys.readouterr().out.splitlines() if "Changed" in line]
    assert line.endswith("Changed since then: --lr 0.01 -> 0.5; the data.")
    assert [line["lr"] for line in compare.metrics(run)] == [0.01, 0.01, 0.01, 0.5]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-5] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        slow("state/rank*", lambda path: path.write_bytes(path.read_bytes()[:-100])),
        ("state/rank*", flip_a_bit),
        slow("state/roles.pt", flip_a_bit),
        slow("state/*", lambda path: path.unlink()),
        ("checkpoint.json", lambda path: path.write_text('{"format": 1, "st')),
        slow("checkpoint.json", lambda path: path.unlink()),
    ],
)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, tmp_path, capsys, pattern, damage):
    run = train("--steps 3 --save-every 1")
    shutil.copytree(run, tmp_path / "whole")
    damage(next((run / "checkpoints" / "step-000003").glob(pattern)))
    train("--steps 3")
    output = capsys.readouterr()
    assert "step-000003 cannot be resumed" in output.err and "Resuming from" in output.out
    compare.assert_identical(run, tmp_path / "whole")


def test_weights_are_never_overwritten_by_a_fresh_start(train):
    run = train()
    (run / "checkpoints" / "step-000002" / "checkpoint.json").unlink()
    with pytest.raises(UserError, match=r"No checkpoint in .* is intact"):
        train()
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(UserError, match="lora exists, but there is no checkpoint"):
        train()


def test_only_the_run_that_made_exports_may_start_over_beside_them(train):
    recipe = runpy.run_path(str(HERE / "two_roles.py"))
    shutil.rmtree(train(recipe=recipe) / "checkpoints")
    with pytest.raises(UserError, match="exports belongs to another run: its --seed"):
        train("--seed 1", recipe)
    assert len(compare.metrics(train(recipe=recipe))) == 2


@pytest.mark.parametrize("name", [slow("run.json"), "checkpoints/step-000002/checkpoint.json"])
def test_a_newer_format_is_refused(train, name):
    path = train() / name
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 3}))
    with pytest.raises(UserError, match="newer reeltune"):
        train()


def test_a_model_without_data_is_warned_about(wan_lora, tiny_wan, tmp_path, capsys):
    for flags, warned in ((f"--model {tiny_wan} --height 32 --width 32 --frames 9", True), ("", False)):
        wan_lora["main"](cli.parse(wan_lora["Config"], f"{flags} --dry-run --output {tmp_path}".split()))
        assert ("there is no --data" in capsys.readouterr().err) == warned


def test_a_runs_lora_folder_leads_to_the_run(train):
    with pytest.raises(UserError, match=r"not a run folder.* Pass .*/run\.$"):
        read_run(train() / "lora")


def test_an_output_that_is_a_file(train, tmp_path):
    (tmp_path / "run").write_text("mine")
    with pytest.raises(UserError, match="--output"):
        train()


def test_a_dry_run_loads_nothing_and_leaves_a_run_alone(train, monkeypatch, capsys):
    run = train()
    before = files_of(run)
    capsys.readouterr()
    monkeypatch.setattr(Transformer, "load_weights", None)
    train("--dry-run --steps 9")
    output = capsys.readouterr().out
    assert "parameters train" in output and "of gradients and optimizer state" in output and "Dry run" in output
    assert {path.name for path, data in files_of(run).items() if before.get(path) != data} <= {"data_report.json"}


def test_weights_alone_are_exported_at_their_own_interval(train):
    run = train("--steps 5 --export-every 2 --save-every 0", runpy.run_path(str(HERE / "two_roles.py")))
    assert names(run / "exports") == ["step-000002", "step-000004", "step-000005"]
    assert names(run / "exports" / "step-000002") == ["lora"] and names(run / "checkpoints") == ["step-000005"]
    assert lora_files.read_metadata(run / "exports" / "step-000002" / "lora")["timesteps"] == [1000, 500]
    assert compare.updates(run / "checkpoints" / "step-000005") == {"student": 2, "critic": 5}
    assert all(4 in values.shape for values in compare.exported(run).values())  # rank 4: the critic is not in it


class Counter:
    def __init__(self):
        self.count, self.restored = torch.tensor(0), "never"

    def state(self):
        return {"count": self.count, "table": torch.arange(6).view(2, 3).T.bfloat16()}

    def restore(self, state):
        self.restored = state


def test_a_recipes_own_state_is_kept(flags):
    counters = []
    for steps, name in ((2, "counter"), (3, "counter"), (4, "new")):
        cfg = cli.parse(TrainConfig, f"{flags} --steps {steps}".split())
        spec = wan.read_spec(cfg.model, None)
        with Run(cfg := cfg.for_model(spec), spec, recipe="test") as run:
            role = run.train("transformer", wan.build(spec, cfg))
            run.keep(name, counter := Counter())
            for step in filter(None, run.steps()):
                role.update(step, [Loss(sum(p.sum() for p in role.model.parameters()))])
                counter.count += 1
        counters.append(counter)
    assert counters[0].restored == "never" and counters[2].restored is None
    torch.testing.assert_close(counters[1].restored, counters[0].state())


@pytest.fixture
def offline_wandb(monkeypatch, tmp_path):
    wandb = pytest.importorskip("wandb")
    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "SILENT": "true", "CONSOLE": "off"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in ("CACHE", "CONFIG", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    yield wandb
    wandb.teardown()


@pytest.mark.exhaustive
def test_wandb_gets_the_losses_and_a_video(train, prompts, offline_wandb, tmp_path):
    from wandb.proto.wandb_internal_pb2 import Record

    assert not (train(f"--output {tmp_path / 'quiet'}") / "wandb").exists()
    run = train(f"--wandb project --steps 3 --sample-every 3 --prompts {prompts}")
    offline_wandb.teardown()

    [log] = run.glob("wandb/offline-run-*/*.wandb")
    history = []
    for data in records(log.read_bytes()):
        record = Record.FromString(data)
        if record.WhichOneof("record_type") == "history":
            history.append(
                {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in record.history.item}
            )
    wanted = [(line["step"], line["loss"]) for line in compare.metrics(run)]
    assert [(row["_step"], row["loss"]) for row in history if "loss" in row] == wanted
    assert any("a blue ball" in json.dumps(row) for row in history if row["_step"] == 3)
    videos = {path.read_bytes() for path in log.parent.glob("files/media/videos/*.mp4")}
    assert (run / "samples" / "step-000003" / "01.mp4").read_bytes() in videos
    assert yaml.safe_load((run / "config.yaml").read_text())["wandb"] == "project"


class FakeWandbRun:
    """Stands in for a run on wandb's server, which has the steps before `step`."""

    def __init__(self, step):
        self.step, self.config, self.logged = step, mock.Mock(), []

    def log(self, values, step):
        self.logged.append(step)

    def finish(self, exit_code):
        self.exit_code = exit_code


def test_wandb_resumes_after_what_it_has_and_starts_over_with_the_run(train, monkeypatch):
    wandb = pytest.importorskip("wandb")
    wandb_runs = [FakeWandbRun(0), FakeWandbRun(4), FakeWandbRun(0)]
    monkeypatch.setattr(wandb, "init", init := mock.create_autospec(wandb.init, side_effect=wandb_runs))
    run = train("--wandb project")
    train("--wandb project --steps 5")  # as after a crash in step 4
    shutil.rmtree(run / "checkpoints"), shutil.rmtree(run / "lora")
    monkeypatch.setattr(Run, "save", lambda run, step: 1 / step)
    with pytest.raises(ZeroDivisionError):
        train("--wandb project")
    assert [(wandb_run.logged, wandb_run.exit_code) for wandb_run in wandb_runs] == [([1, 2], 0), ([4, 5], 0), ([], 1)]
    first, resumed, again = (call.kwargs["id"] for call in init.call_args_list)
    assert first == resumed != again


def test_a_name_that_wandb_refuses_stops_the_run_before_any_work(train, offline_wandb, monkeypatch):
    monkeypatch.setattr("reeltune.common.data.prepare", None)
    with pytest.raises(UserError, match=r"--wandb team/project cannot start: .*WANDB_ENTITY"):
        train("--wandb team/project")


def test_running_out_of_memory_names_only_what_can_still_help(train, monkeypatch):
    error = torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. GPU 0 has a total")
    monkeypatch.setattr(Role, "update", mock.Mock(side_effect=error))
    with pytest.raises(UserError, match=r"allocate 2 GiB.\nTo fit:") as caught:
        train()
    assert "--base-precision fp8" in str(caught.value) and "--batch-size" not in str(caught.value)


def records(log):
    """wandb's log is LevelDB's: blocks of 32 KiB, with chunks of a checksum, a length, a type and data."""
    position, record = 7, b""
    while position + 7 <= len(log):
        if (left := -position % 32768) and left < 7:
            position += left
            continue
        length, kind = int.from_bytes(log[position + 4 : position + 6], "little"), log[position + 6]
        record += log[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last chunk of one
            yield record
            record = b""
