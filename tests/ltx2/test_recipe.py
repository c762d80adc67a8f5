"""recipes/ltx2_lora.py from clips with sound to a video with sound."""

import json
import math
import shutil
from functools import partialmethod

import av
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from recipes import generate, ltx2_lora
from reeltune.common import data
from reeltune.common.attention.sampled import SampledBackward
from reeltune.common.errors import UserError
from reeltune.common.models.ltx2 import block
from reeltune.common.run import Run, cli
from tests.docs import pages

LORA = "lora/pytorch_lora_weights.safetensors"


@pytest.fixture
def train(folders, sound_clips, tmp_path_factory):
    cache = tmp_path_factory.getbasetemp() / "ltx2-recipe-cache"

    def train(output, flags, clips=sound_clips):
        common = "--rank 4 --alpha 8 --lr 5e-3 --sample-every 0 --eval-every 0"
        paths = ["--model", str(folders("2.3")), "--data", str(clips), "--output", str(output), "--cache", str(cache)]
        ltx2_lora.main(cli.parse(ltx2_lora.Config, [*paths, *f"{common} {flags}".split()]))
        return output

    return train


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def test_both_streams_learn_are_logged_apart_and_samples_have_sound(train, tmp_path):
    run = train(tmp_path / "run", "--steps 12 --eval-every 12 --sample-every 12 --start-image --audio-weight 0.5")
    before, lines = json.loads((run / "metrics_step0.json").read_text()), metrics(run)
    for stream in ("video", "audio"):
        assert lines[-1][f"train_clips_{stream}_loss"] < 0.98 * before[f"train_clips_{stream}_loss"]
    assert sum("audio_loss" not in line for line in lines) == 4  # one clip of three is silent
    for line in lines:
        assert line["loss"] == pytest.approx(line["video_loss"] + 0.5 * line.get("audio_loss", 0))

    generate.main(generate.Config("a red square", tmp_path / "out.mp4", run))
    for video in (tmp_path / "out.mp4", run / "samples" / "step-000012" / "00.mp4"):
        with av.open(video) as file:
            assert file.streams.video[0].frames == 9
            sound = file.streams.audio[0]
            assert sound.rate == 48000 and sound.duration * sound.time_base == pytest.approx(9 / 16, abs=1 / 16)
    assert "controls" in (run / "report.html").read_text()


def test_the_best_step_is_judged_by_the_held_out_loss_alone(train, sound_clips, tmp_path):
    clips = shutil.copytree(sound_clips, tmp_path / "clips", ignore=shutil.ignore_patterns("2.*"))
    run = train(tmp_path / "run", "--steps 1 --eval-every 1 --holdout 1 --audio-weight 0", clips)
    (line,), (best,) = metrics(run), run.glob("best/*.json")
    assert json.loads(best.read_text())["val_loss"] == line["val_loss"] == line["val_video_loss"]
    assert line["val_audio_loss"] != line["val_loss"]


def test_a_lora_on_the_audio_alone_gets_past_silent_clips(train, tmp_path):
    lines = metrics(train(tmp_path / "run", "--steps 3 --lora-targets audio_attn1.to_q"))
    assert sorted(("audio_loss" in line, line["grad_norm"] > 0) for line in lines) == [(0, 0), (1, 1), (1, 1)]


def test_a_users_model_without_data_is_warned_of_the_demo(folders, tmp_path, capsys):
    flags = ["--model", folders("2.3"), "--output", tmp_path / "run", "--cache", tmp_path / "cache", "--dry-run"]
    ltx2_lora.main(cli.parse(ltx2_lora.Config, list(map(str, flags))))
    said = "".join(capsys.readouterr())
    assert "there is no --data" in said and "48 of 9x32x48 + audio" in said


@pytest.mark.exhaustive
def test_verify_passes_and_catches_a_fault_in_the_audio_stream(train, tmp_path, monkeypatch, capsys):
    train(tmp_path / "right", "--steps 0 --verify")
    assert "Verified" in (said := capsys.readouterr().out) and "not compared" not in said
    rotated = block.qk_norm_split_rope
    monkeypatch.setattr(block, "qk_norm_split_rope", lambda x, *rest: x if x.shape[-1] == 8 else rotated(x, *rest))
    with pytest.raises(UserError, match=r"transformer_blocks\.0"):
        train(tmp_path / "wrong", "--steps 0 --verify")


@pytest.mark.exhaustive
def test_a_sampled_backward_keeps_the_loss_and_changes_the_gradient(train, tmp_path, monkeypatch):
    monkeypatch.setattr(SampledBackward, "edge", 1)
    runs = (train(tmp_path / share, f"--steps 1 --attention-backward {share}") for share in ("exact", "0.25"))
    exact, sampled = (metrics(run)[0] for run in runs)
    assert sampled["loss"] == pytest.approx(exact["loss"], rel=1e-6) and sampled["grad_norm"] != exact["grad_norm"]


@pytest.mark.exhaustive
def test_four_steps_equal_two_and_two_with_masks_stills_and_preservation(train, sound_clips, tmp_path):
    clips = shutil.copytree(sound_clips, tmp_path / "clips")
    Image.linear_gradient("L").resize((48, 48)).save(clips / "0.mask.png")
    Image.new("RGB", (48, 48), "red").save(clips / "still.png")
    (clips / "still.txt").write_text("a red still")
    flags = "--start-image --buckets --trigger ring --class-word circle --preserve 1 --steps"
    whole = train(tmp_path / "whole", f"{flags} 4", clips)
    train(tmp_path / "parts", f"{flags} 2", clips)
    parts = train(tmp_path / "parts", f"{flags} 4", clips)
    assert [line["loss"] for line in metrics(parts)] == [line["loss"] for line in metrics(whole)]
    torch.testing.assert_close(load_file(parts / LORA), load_file(whole / LORA), rtol=0, atol=0)


@pytest.mark.exhaustive
def test_generate_compares_checkpoints_with_sound_and_the_card_names_the_image(train, tmp_path):
    run = train(tmp_path / "run", "--steps 2 --save-every 1 --start-image")
    assert "--image first.png" in (run / "README.md").read_text()
    flags = {"checkpoints": ("all",), "compare_strengths": (0.0, 1.0)}
    generate.main(generate.Config("a red square", tmp_path / "page", run, **flags))
    sounds = []
    for video in sorted((tmp_path / "page").glob("*.mp4")):
        with av.open(video) as file:
            sounds.append(b"".join(frame.to_ndarray().tobytes() for frame in file.decode(audio=0)))
    assert sounds[0] == sounds[2] and len(set(sounds)) == 3  # at strength 0 both steps are the base model


@pytest.mark.exhaustive
@pytest.mark.parametrize("flags", ["", "--start-image", "--full"])
def test_the_cards_script_makes_a_video_with_sound_in_diffusers(train, folders, tmp_path, monkeypatch, flags):
    monkeypatch.chdir(run := train(tmp_path / "run", f"--steps 1 --width 32 {flags}"))  # diffusers refuses 48
    (run / "2.3").symlink_to(folders("2.3"))
    Image.new("RGB", (32, 32), "red").save("first.png")
    (script,) = pages.blocks(card := run / "README.md", "python")
    exec(script, names := {})
    with av.open("out.mp4") as file:
        assert (file.streams.video[0].frames, file.streams.audio[0].rate) == (9, 48000)
    adapted = hasattr(names["pipe"].transformer, "peft_config")
    assert adapted == ("lora/comfyui.safetensors" in card.read_text()) == (flags != "--full")


@pytest.mark.exhaustive
def test_a_sample_can_be_written_as_the_latents_of_both_streams(train, tmp_path, monkeypatch):
    monkeypatch.setattr(Run, "sample", partialmethod(Run.sample, latents=True))
    run = train(tmp_path / "run", "--steps 1 --sample-every 1")
    saved = load_file(run / "samples" / "step-000001" / "00.safetensors")
    assert {name: x.shape for name, x in saved.items()} == {"video": (1, 4, 3, 2, 3), "audio": (1, 14, 4)}


def batch_of(count, *shape, **fields):
    latents = torch.ones(()).expand(count, 1, *shape)
    return data.Batch(latents, {}, ("clip",) * count, (0, 1), 0, **fields)


@pytest.mark.parametrize("frames, mean", [(1, 0.95), (4, 2.05)])
def test_noise_levels_follow_the_stretched_logit_normal(frames, mean):
    sigma = ltx2_lora.draw_sigma(batch_of(20_000, frames, 32, 32), "sigma", None)
    normal = torch.distributions.Normal(mean, 1.0)
    low, high = normal.icdf(torch.tensor([0.005, 0.999])).sigmoid()
    for level in (0.1, 0.5, 0.8, 0.95):
        expected = 0.9 * normal.cdf((low + level * (high - low)).logit()) + 0.1 * level
        assert abs((sigma < level).float().mean() - expected) < 0.01
    assert torch.equal(sigma, ltx2_lora.draw_sigma(batch_of(20_000, 1, 1, 1), "sigma", math.exp(mean)))


def test_noise_levels_keep_their_spread_on_a_very_long_clip():
    full_hd, longer = (ltx2_lora.draw_sigma(batch_of(1000, frames, 34, 60), "sigma", None) for frames in (16, 61))
    torch.testing.assert_close(longer, full_hd, rtol=0, atol=1e-3)


def test_a_given_frame_and_a_masked_cell_have_no_loss():
    batch = batch_of(200, 3, 1, 2, loss_mask=torch.tensor([1.0, 0.0]).expand(200, 1, 3, 1, 2))
    x = ltx2_lora.add_noise(batch, torch.full((200,), 0.5), None, start_image=True)
    given = x.sigma[:, 0] == 0
    assert 70 < given.sum() < 130 and torch.equal(x.video[given, :, 0], batch.latents[given, :, 0])
    velocity = batch.normal("noise") - batch.latents + 2
    velocity[given, :, 0] = velocity[..., 1] = 100
    assert ltx2_lora.flow_losses(lambda *_, **__: velocity, batch, x) == {"video": pytest.approx(2.0)}


@pytest.mark.parametrize("flags", ["--audio-weight -1", "--frames 8", "--base-model x", "--vae x.safetensors"])
def test_mistakes_are_refused_before_any_work(train, tmp_path, flags):
    with pytest.raises(UserError, match=flags.split()[0]):
        train(tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()
