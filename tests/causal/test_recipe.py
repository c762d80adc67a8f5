"""The recipe and generate.py, called as users call them."""

import json
import shutil

import av
import numpy as np
import pytest
import torch
import yaml
from PIL import Image
from safetensors.torch import load_file, save_file

from recipes import causal_forcing, generate, wan_lora
from reeltune.common.causal import stages
from reeltune.common.causal.stream import CausalSampler
from reeltune.common.data.media import writer
from reeltune.common.errors import UserError
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.run import cli
from reeltune.common.weights.weight_files import split_name
from tests.causal import helpers, scenes
from tests.launch import compare, faults
from tests.launch.harness import ROOT

USUAL = "--lr 1e-2 --steps 2 --eval-every 0 --sample-every 0 --solver-steps 2"
FIRST = "--height 32 --width 32 --frames 21 --block-frames 2 --rank 4"


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    """The memory probe would add a step to every short run. The `teacher` run and the probe's own tests have it."""
    faults.without_probe(monkeypatch)


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return scenes.unequal(tmp_path_factory.mktemp("scenes"), 32)


def train(output, flags):
    causal_forcing.main(cli.parse(causal_forcing.Config, f"{USUAL} --output {output} {flags}".split()))
    return output


def stream(output, flags, *words):
    generate.main(cli.parse(generate.Config, [*f"--output {output} {flags}".split(), *words]))
    return frames(output)


def frames(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


@pytest.fixture(scope="module")
def first(three_heads, data):
    return f"--model {three_heads} --data {data} {FIRST}"


@pytest.fixture(scope="module")
def teacher(tmp_path_factory, first):
    flags = "--ema-decay 0.5 --eval-every 2 --sample-every 2 --sample-frames 37"
    return train(tmp_path_factory.mktemp("teacher"), f"{first} {flags}")


def settings(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def test_samples_are_longer_than_the_clips_and_come_from_live_and_averaged_weights(teacher):
    before, after = (sorted(path.name for path in (teacher / f"samples/step-00000{n}").glob("*.mp4")) for n in (0, 2))
    assert before == ["00.mp4", "01.mp4"] and after == ["00-live.mp4", "00.mp4", "01-live.mp4", "01.mp4"]
    live, averaged = (frames(teacher / "samples/step-000002" / name) for name in after[:2])
    assert len(live) == len(averaged) == 37 and not np.array_equal(live, averaged)
    assert "train_clips_loss" in compare.metrics(teacher)[-1]


def test_generate_streams_what_the_run_sampled(teacher, tmp_path, monkeypatch):
    prompt, *then = (teacher / "samples/step-000002/00.txt").read_text().splitlines()
    words = ["--prompt", prompt, *(["--then", *then] if then else [])]
    write = writer.write_video
    monkeypatch.setattr(writer, "write_video", lambda *args, quick: write(*args))  # compressed as samples are
    ours = stream(tmp_path / "out.mp4", f"--run {teacher} --frames 37", *words)
    assert np.abs(ours.astype(int) - frames(teacher / "samples/step-000002/00.mp4")).mean() < 0.1


def test_frames_are_written_as_they_come_and_a_later_prompt_changes_only_later_frames(teacher, tmp_path, monkeypatch):
    events, videos, blocks = [], [], CausalSampler.blocks

    def noting(*args):
        for block in blocks(*args):
            events.append("block")
            yield block

    def write(path, chunks, fps):
        videos.append(torch.cat([events.append(len(chunk)) or chunk for chunk in chunks]))

    monkeypatch.setattr(CausalSampler, "blocks", noting)
    monkeypatch.setattr("reeltune.common.causal.stream.write_stream", write)
    for then, flags in (("blue", "--frames 34"), ("green", "--shot-blocks 3 2")):
        words = f"--run {teacher} --output {tmp_path}/out.mp4 --prompt red --then {then} {flags}".split()
        generate.main(cli.parse(generate.Config, words))
    assert events[:10] == ["block", 5, "block", 8, "block", 8, "block", 8, "block", 5] and len(videos[1]) == 37
    assert torch.equal(videos[0][:21], videos[1][:21]) and not torch.equal(videos[0][21:29], videos[1][21:29])


@pytest.mark.parametrize(
    "middle", ["ode --ode-clips 1", pytest.param("consistency --full", marks=pytest.mark.exhaustive)]
)
def test_each_stage_starts_from_the_one_before(teacher, three_heads, data, tmp_path, middle):
    few = train(tmp_path / "few", f"--init {teacher} --stage {middle} --lr 1e-9")
    student = train(tmp_path / "student", f"--init {few} --stage dmd --generator-every 2 --lr 1e-9 --critic-lr 1e-2")
    assert settings(student)["critic"] == str(three_heads) and settings(student)["data"] == [str(data)]
    assert compare.updates(compare.checkpoints(student)[-1]) == {"student": 1, "critic": 2}
    assert len(list(few.glob("trajectories/*/*"))) == ("ode" in middle)

    def latents(name, flags):
        run = train(tmp_path / name, f"{flags} --stage dmd --steps 0 --sample-every 1 --sample-latents")
        assert not (run / "checkpoints").exists() and (run / "samples/step-000000/00.txt").exists()
        return load_file(run / "samples/step-000000/00.safetensors")["latents"]

    start, end = latents("start", f"--init {teacher}"), latents("end", f"--init {student}")
    base = latents("base", f"--model {three_heads} --data {data} {FIRST}")
    assert (end - start).abs().max() < 1e-4 < 0.01 < (base - start).abs().max()
    assert len(stream(tmp_path / "out.mp4", f"--run {student} --prompt red --frames 10")) == 10
    with pytest.raises(UserError, match="always takes 4 steps"):
        stream(tmp_path / "out.mp4", f"--run {student} --prompt red --steps 9")


def test_a_cold_start_from_another_trainers_file(first, three_heads, tmp_path):
    weights = load_file(three_heads / "transformer/diffusion_pytorch_model.safetensors")
    weights = {name: 0.5 * value for name, value in weights.items()}
    original = {}
    for name, value in weights.items():
        layer, leaf = split_name(name)
        original[f"model._fsdp_wrapped_module.{KEY_MAP.from_diffusers(layer).spellings[0]}{leaf}"] = value
    torch.save(
        {"generator": {name: -x for name, x in original.items()}, "generator_ema": original}, tmp_path / "model.pt"
    )
    run = train(tmp_path / "run", f"{first} --init {tmp_path}/model.pt --full --lr 1e-9")
    trained = load_file(next(run.glob("model/transformer/*.safetensors")))
    torch.testing.assert_close(trained, weights, atol=1e-6, rtol=0)
    flags = f"--model {tmp_path}/model.pt --base-model {three_heads} --height 32 --width 32 --frames 13 --prompt red"
    assert len(stream(tmp_path / "out.mp4", f"{flags} --block-frames 2 --timesteps 1000 500")) == 13


def test_a_cold_start_from_another_trainers_lora_takes_its_generator(first, three_heads, tmp_path):
    width = len(load_file(three_heads / "transformer/diffusion_pytorch_model.safetensors")["blocks.0.attn1.to_q.bias"])
    down, up = helpers.noise(4, width), helpers.noise(width, 4)
    a, b = (f"base_model.model.blocks.0.self_attn.q.lora_{half}.weight" for half in "AB")
    stored = {"generator_lora": {a: down, b: up}, "critic_lora": {a: -down, b: up}, "step": 3}
    torch.save(stored, tmp_path / "model.pt")
    run = train(tmp_path / "run", f"{first} --init {tmp_path}/model.pt --lr 1e-9")
    trained = load_file(run / "lora/pytorch_lora_weights.safetensors")
    a, b = (trained[f"transformer.blocks.0.attn1.to_q.lora_{half}.weight"] for half in "AB")
    torch.testing.assert_close(b @ a, up @ down, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "flags",
    [
        "--forcing diffusion --independent-first-frame --frames 17",
        pytest.param("--forcing diffusion", marks=pytest.mark.exhaustive),
        pytest.param("--independent-first-frame --frames 17", marks=pytest.mark.exhaustive),
    ],
)
def test_ti2v_trains_and_streams_from_a_start_image(wan_folders, data, tmp_path, flags):
    run = train(tmp_path / "run", f"--model {wan_folders('ti2v')} --data {data} {FIRST} --start-image {flags}")
    student = train(tmp_path / "student", f"--init {run} --stage dmd --generator-every 2")
    videos = []
    for level in (0, 255):
        Image.new("RGB", (32, 32), (level,) * 3).save(tmp_path / "start.png")
        videos.append(stream(tmp_path / "out.mp4", f"--run {student} --prompt red --image {tmp_path}/start.png"))
    assert not np.array_equal(videos[0][0], videos[1][0]) and not np.array_equal(videos[0][-1], videos[1][-1])
    with pytest.raises(UserError, match="Give --image"):
        stream(tmp_path / "out.mp4", f"--run {student} --prompt red")


@pytest.mark.parametrize(
    "flags",
    [
        "--error-recycling --error-buckets 2 --error-entries 2 --error-noise 0.5 --ema-decay 0.5 --ema-start 1",
        "--stage ode --ode-clips 4",
        pytest.param("--stage consistency", marks=pytest.mark.exhaustive),
        "--stage dmd --generator-every 2 --ema-decay 0.5",
    ],
)
def test_a_resume_is_exact_and_the_memory_probe_leaves_no_trace(first, tmp_path, flags, capsys, monkeypatch):
    whole = train(tmp_path / "whole", f"{first} {flags} --batch-size 2 --steps 4")
    monkeypatch.undo()  # turns the probe on
    train(tmp_path / "parts", f"{first} {flags} --batch-size 2")
    parts = train(tmp_path / "parts", f"--config {tmp_path}/parts/config.yaml --steps 4")
    compare.assert_identical(parts, whole)
    torch.testing.assert_close(errors_and_trajectories(parts), errors_and_trajectories(whole), atol=0, rtol=0)
    assert bool(errors_and_trajectories(whole)) == ("--error-recycling" in flags or "--stage ode" in flags)
    said = capsys.readouterr().out
    assert "fill anew" not in said and said.count("Memory probe") == 2


def errors_and_trajectories(run):
    paths = [*compare.checkpoints(run)[-1].glob("state/kept-errors*"), *run.glob("trajectories/*/*")]
    return {path.name: load_file(path) for path in paths}


def test_the_memory_probe_writes_no_trajectories(first, tmp_path, monkeypatch):
    monkeypatch.undo()  # turns the probe on
    step, files_after = causal_forcing.Ode.step, []

    def counting(stage, number):
        stats = step(stage, number)
        files_after.append((stage.clips.probing, len(list(tmp_path.glob("trajectories/*/*")))))
        return stats

    monkeypatch.setattr(causal_forcing.Ode, "step", counting)
    train(tmp_path, f"{first} --stage ode --steps 1")
    assert files_after == [(True, 0), (False, 1)]


def test_the_teacher_learns(first, tmp_path):
    run = train(tmp_path, f"{first} --full --steps 20 --eval-every 20 --lr 3e-3")
    before = json.loads((run / "metrics_step0.json").read_text())["train_clips_loss"]
    assert compare.metrics(run)[-1]["train_clips_loss"] < 0.8 * before


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--stage dmd --error-recycling", "--stage teacher"),
        ("--timesteps 900 500", "--timesteps"),
        ("--window 2 --sink 1", "--window"),
        ("--error-clean 2", "--error-clean"),
        ("--guidance 0.5", "--guidance"),
        ("--init nowhere", "--init .*nowhere is not a run folder"),
    ],
)
def test_training_mistakes_name_their_flag(first, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        train(tmp_path / "run", f"{first} {flags}")
    assert not (tmp_path / "run").exists()


def test_a_run_is_not_continued_as_another_stage_or_started_from_itself(first, teacher, wan_folders, tmp_path):
    with pytest.raises(UserError, match="--stage"):
        train(teacher, f"{first} --stage consistency")
    with pytest.raises(UserError, match="own folder"):
        train(teacher, f"--init {teacher} --stage consistency")
    with pytest.raises(UserError, match="text-to-video or from TI2V-5B"):
        train(tmp_path, f"--model {wan_folders('i2v')}")


def test_a_resume_refuses_a_teacher_that_has_trained_on(first, tmp_path):
    teacher = train(tmp_path / "teacher", first)
    train(tmp_path / "few", f"--init {teacher} --stage consistency --steps 1")
    train(teacher, f"{first} --steps 3")
    with pytest.raises(UserError, match="another run: its teacher"):
        train(tmp_path / "few", f"--init {teacher} --stage consistency")


@pytest.mark.exhaustive
def test_a_resume_knows_the_dmd_teacher_by_its_weights(first, three_heads, tmp_path):
    copy, flags = shutil.copytree(three_heads, tmp_path / "copy"), f"{first} --stage dmd --generator-every 1"
    train(tmp_path / "run", f"{flags} --steps 1 --teacher {three_heads}")
    assert len(compare.metrics(train(tmp_path / "run", f"{flags} --teacher {copy}"))) == 2
    file = copy / "transformer/diffusion_pytorch_model.safetensors"
    save_file({name: 2 * value for name, value in load_file(file).items()}, file)
    with pytest.raises(UserError, match="another run: its teacher"):
        train(tmp_path / "run", f"{flags} --steps 3 --teacher {copy}")


def test_sparse_weights_are_refused_and_bidirectional_ones_are_no_teacher(three_heads, data, tmp_path, capsys):
    flags = (
        f"--model {three_heads} --data {data} --output {tmp_path}/sparse --height 32 --width 32 --frames 5 --steps 1"
    )
    wan_lora.main(cli.parse(wan_lora.Config, f"{flags} --sparsity 0.5 --sample-every 0 --eval-every 0".split()))
    with pytest.raises(UserError, match="without --sparsity"):
        train(tmp_path / "run", f"--init {tmp_path}/sparse --stage ode --teacher {three_heads} {FIRST}")
    said = capsys.readouterr().err
    assert "is not causal" in said and "--teacher acts only in --stage dmd" in said


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--then a b c --frames 9", "before shot 3"),
        ("--then a --shot-blocks 2", "--shot-blocks"),
        ("--window 1", "--window"),
        ("--block-frames 2", "Leave out --block-frames"),
        ("--image picture.png", "without a start image"),
    ],
)
def test_streaming_mistakes_name_their_flag(teacher, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        stream(tmp_path / "out.mp4", f"--run {teacher} --prompt red {flags}")


def test_a_bidirectional_model_refuses_streaming_flags(three_heads, tmp_path):
    with pytest.raises(UserError, match="--then is for causal models"):
        stream(tmp_path / "out.mp4", f"--model {three_heads} --prompt red --then blue")


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/configs/causal_*.yaml")), ids=lambda path: path.stem)
def test_the_shipped_configs_are_valid(path, wan_folders):
    model = wan_folders("ti2v" if "5b" in path.stem else "t2v")
    words = ["--config", str(path), "--model", str(model)]
    cfg, spec = causal_forcing.resolve_config(cli.parse(causal_forcing.Config, words))
    streaming = causal_forcing.streaming_config(cfg, spec)
    assert (sum(cfg.sizes(spec)), streaming.blocks.frames) in ((96, 8), (384, 8), (21, 3)) and streaming.shift == 5


def test_a_stage_inherits_every_flag_that_chooses_the_data(tmp_path):
    chosen = {"data": ["me/clips"], "split": "small", "data_config": "cats", "data_files": ["a/*"], "holdout": 2}
    settings = {"full": True, "model": "base", **chosen}
    cfg = stages.init_from_run(causal_forcing.Config(), settings, tmp_path / "model")
    assert json.loads(json.dumps({name: getattr(cfg, name) for name in chosen})) == chosen
