"""Which weights a run keeps, what they carry, and the disk that they take."""

import json
import os
import shutil
from collections import Counter
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from reeltune.common import files
from reeltune.common.distributed.world import World
from reeltune.common.errors import UserError
from reeltune.common.run import Run, checkpoints, cli, disk
from reeltune.common.run.finished import read_run
from reeltune.common.run.folder import RunFolder
from reeltune.common.weights import lora_files
from tests.launch import compare
from tests.run.test_report import Page
from tests.run.test_run import names


def test_the_best_weights_outlast_rotation_and_a_resume(train, tmp_path, monkeypatch):
    losses = {0: 0.1, 1: 3.0, 2: 1.0, 3: float("nan"), 4: 2.0, 5: 1.5}
    log = Run.log
    monkeypatch.setattr(Run, "log", lambda run, step, v: log(run, step, v | {"val_loss": losses[step]}))
    flags = "--save-every 3 --keep-checkpoints 1 --ema-decay 0.5"
    train(f"{flags} --steps 4")
    run = train(f"{flags} --steps 5")
    wanted = train(f"{flags} --steps 2 --no-keep-best --output {tmp_path}/two")
    assert json.loads((run / "best/best.json").read_text())["step"] == 2 and not (wanted / "best").exists()
    torch.testing.assert_close(compare.exported(run / "best"), compare.exported(wanted), rtol=0, atol=0)
    assert read_run(run / "best").steps_with_weights() == {2: run / "best", 5: run / "checkpoints/step-000005"}
    assert lora_files.read_metadata(run / "lora")["step"] == 5

    page = Page(run / "report.html")
    assert page.values("path", "class")[:2] == ["best", "kept"] and "2 ▲ best" in page.text
    assert page.values("a", "href") == ["best/", "checkpoints/step-000005/"]


@pytest.mark.exhaustive
def test_other_held_out_clips_start_the_search_for_the_best_again(train):
    path = train("--holdout 1 --eval-every 1") / "best/best.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"val_loss": 0.0}))
    train("--holdout 1 --eval-every 1 --steps 3")
    assert json.loads(path.read_text())["step"] < 3
    train("--holdout 2 --eval-every 1 --steps 4")
    assert json.loads(path.read_text())["step"] == 4


def test_exports_carry_their_origin_in_bf16_under_the_runs_name(train, tiny_wan):
    umask = os.umask(0o022)
    run = train("--steps 3 --export-every 2 --trigger zork --export-dtype bf16 --named-exports")
    os.umask(umask)
    assert names(run / "exports") == ["step-000002", "step-000003"]
    folder = run / "exports/step-000002/lora"
    assert (folder / "run-000002.safetensors").read_bytes() == (folder / "comfyui.safetensors").read_bytes()
    assert lora_files.read_metadata(folder) == {"trigger": ["zork"], "base_model": tiny_wan.name, "step": 2}
    exported = torch.cat([v.flatten() for v in load_file(run / "lora" / lora_files.DIFFUSERS_FILE).values()])
    live = compare.state(compare.checkpoints(run)[-1])["transformer", "weight"]
    assert torch.equal(exported.sort().values, live.bfloat16().sort().values) and exported.dtype == torch.bfloat16
    assert {path.stat().st_mode & 0o777 for path in run.rglob("*") if path.is_file()} == {0o644}


def test_epochs_count_repeats_and_the_global_batch(train, wan_lora, capsys):
    run = train("--steps 2")  # the fixture's own --steps must not count as given with --epochs
    flags = ["--config", str(run / "config.yaml"), "--epochs", "2", "--repeats", "3", "--batch-size", "8"]
    flags += ["--lr-schedule", "cosine", "--output", str(run.with_name("epochs"))]
    wan_lora["main"](cli.parse(wan_lora["Config"], flags))
    rates = [line["lr"] for line in compare.metrics(run.with_name("epochs"))]
    assert rates == pytest.approx([0.01, 0.0075, 0.0025])  # 2 x 3 x 4 clips, 8 a step
    with pytest.raises(UserError, match="Give one of them"):
        train("--epochs 2")


def test_a_full_run_stays_within_the_disk_that_it_announced(train, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_LINK_BYTES", 0)  # as at a real model's size
    announced, used, peak_bytes, keep_copies = [], [], disk.peak_bytes, RunFolder._keep_copies
    monkeypatch.setattr(disk, "peak_bytes", lambda *args: announced.append(peak_bytes(*args)) or announced[-1])

    def measure(*args):
        paths = [p for p in (tmp_path / "run").rglob("*.safetensors") if p.parent.name not in ("vae", "text_encoder")]
        used.append(sum({path.stat().st_ino: path.stat().st_size for path in paths}.values()))
        keep_copies(*args)

    monkeypatch.setattr(RunFolder, "_keep_copies", measure)
    run = train("--full --steps 4 --save-every 1")
    [(one, peak)] = announced
    assert max(used) == pytest.approx(peak, rel=0.1) and peak < 2.2 * one  # a tiny model's headers are not negligible
    assert names(run / "checkpoints") == ["step-000003", "step-000004"] and (run / "model/comfyui.safetensors").exists()
    assert len({path.stat().st_ino for path in run.glob("**/model/vae/*.safetensors")}) == 1
    assert read_run(run).weights and not any(path.is_symlink() for path in run.rglob("*"))

    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(total=10**12, free=peak - 1))
    with pytest.raises(UserError, match=r"The disk is too small(.|\n)*--export-dtype bf16"):
        train(f"--full --steps 4 --save-every 1 --output {tmp_path}/other")
    assert not (tmp_path / "other/metrics.jsonl").exists()


@pytest.mark.exhaustive
def test_a_released_full_run_with_symbolic_links_opens_and_resumes(train, tiny_wan):
    run = train("--full")
    manifest = run / "checkpoints/step-000002/checkpoint.json"
    saved = json.loads(manifest.read_text())
    manifest.write_text(json.dumps({k: v for k, v in saved.items() if k not in ("metadata", "crc32", "published")}))
    for model in (run / "model", manifest.parent / "model"):
        (model / ".checksums.json").unlink()
        for path in model.glob("vae/*.safetensors"):
            path.unlink()
            path.symlink_to(tiny_wan / "vae" / path.name)
    assert read_run(run).weights == run / "model"
    assert not any(path.is_symlink() for path in (train("--full --steps 3") / "model").rglob("*"))


def test_assembling_many_ranks_shards_opens_each_file_at_most_twice(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoints, "_FILE_BYTES", 64)
    written, opened, safe_open = {}, Counter(), checkpoints.safe_open
    for rank in range(8):
        shards = [(f"p{n}@{2 * rank}", torch.full((2,), float(rank))) for n in range(32)]
        written |= checkpoints.write_tensors(tmp_path, f"rank{rank:04}", shards, World.single("cpu"), "test")
    monkeypatch.setattr(checkpoints, "safe_open", lambda path, *args: opened.update([path]) or safe_open(path, *args))
    reader = checkpoints.ShardReader(tmp_path, written)
    assert all(torch.equal(reader.whole(f"p{n}", (16,)), torch.arange(16.0) // 2) for n in range(32))
    assert len(opened) == 32 and max(opened.values()) <= 2  # once for its header, once for its values
