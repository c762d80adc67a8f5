"""Other projects' checkpoints: streamed as their own pipelines stream them, trained on, and written for them."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file, save_file

from recipes import causal_forcing, convert_lora, generate
from reeltune import ASSETS
from reeltune.common import distill
from reeltune.common.causal import origins, shots, stream
from reeltune.common.causal.conditioning import make_conditioning
from reeltune.common.causal.config import StreamingConfig
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import cli
from reeltune.common.weights import export
from tests import tiny
from tests.causal import authors, helpers
from tests.launch import faults

SMALL = "--height 32 --width 32"


@pytest.fixture(scope="module")
def base(wan_folders):
    return wan_folders("t2v")


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    path = tmp_path_factory.mktemp("released") / "model.pt"
    torch.save(authors.checkpoint(), path)
    return path


def streamed(origin, file, base, lora=None, **flags):
    cfg = generate.Config(prompt="", origin=origin, **flags)
    spec = origins.with_weights(wan.read_spec(str(file), str(base)), origin)
    dit = wan.build(spec, ModelConfig(full=True, init_lora=lora)).load_weights("cpu")
    streaming = stream.resolve_config(cfg, origins.complete({}, cfg, dit))
    assert StreamingConfig.from_metadata(streaming.metadata()) == streaming
    lengths = [(f"shot {number}", blocks) for number, blocks in enumerate(authors.SHOTS[origin])]
    captions, cuts = shots.block_captions(lengths, sum(authors.SHOTS[origin]), streaming.scene_cut_prefix)
    conditioning = make_conditioning([streaming.blocks.frames] * len(captions), [captions], authors.text)
    sampler = stream.CausalSampler(spec, dit, streaming, graphs=True)
    return sampler(replace(conditioning, cuts=cuts), {}, (tiny.CHANNELS, 1, *authors.AREA), authors.generator())


@pytest.mark.parametrize("origin", origins.STREAMING)
def test_a_stream_equals_its_authors_pipeline_past_the_window_and_across_a_prompt_switch(origin, file, base):
    theirs = load_file(Path(__file__).with_name("authors_streams.safetensors"))[origin]
    assert theirs.shape[2] > origins.STREAMING[origin].window.frames
    frames = zip(streamed(origin, file, base).unbind(2), theirs.unbind(2), strict=True)
    worst = max(helpers.distance(*pair) for pair in frames)
    print(f"{origin}: {worst:.1e}")
    assert worst < 1e-4


def sample(tmp_path, flags):
    words = f"{SMALL} --prompt red --frames 9 --output {tmp_path}/out.mp4 {flags}".split()
    generate.main(cli.parse(generate.Config, words))


def test_generate_warns_of_a_foreign_file_unless_its_origin_is_named(file, base, tmp_path, capsys):
    sample(tmp_path, f"--model {file} --base-model {base} --steps 1")
    assert "--origin" in capsys.readouterr().err
    sample(tmp_path, f"--model {file} --base-model {base} --origin longlive-1")
    said = capsys.readouterr()
    assert "--origin" not in said.err and "window of 12 and a sink of 3" in said.out


@pytest.mark.parametrize(
    ("flags", "steps"), [("--origin fastwan", [1000, 757, 522]), ("--timesteps 1000 600", [1000, 600])]
)
def test_a_bidirectional_student_takes_its_few_steps_unguided(base, tmp_path, monkeypatch, flags, steps):
    seen, denoiser = [], distill.denoiser

    def noting(*args):
        return lambda noisy, sigma: seen.append(1000 * sigma) or denoiser(*args)(noisy, sigma)

    monkeypatch.setattr(distill, "denoiser", noting)
    sample(tmp_path, f"--model {base} {flags}")
    assert seen == pytest.approx(steps)


def test_timesteps_go_to_each_expert_and_are_refused_where_there_is_sound(wan_folders, tmp_path, monkeypatch):
    called, forward = [], wan.WanTransformer.forward
    monkeypatch.setattr(wan.WanTransformer, "forward", lambda dit, *a: called.append(dit.component) or forward(dit, *a))
    sample(tmp_path, f"--model {wan_folders('moe')} --timesteps 1000 600")
    assert called == ["transformer", "transformer_2"]
    with pytest.raises(UserError, match=r"--timesteps.*sound"):
        sample(tmp_path, f"--model {ASSETS}/toy-ltx2 --timesteps 1000 600")


def test_a_model_that_is_named_fastwan_gets_a_hint(capsys):
    origins.warn_if_unnamed("Wan-AI/Wan2.1-T2V-1.3B-Diffusers", None)
    assert not capsys.readouterr().err
    origins.warn_if_unnamed("FastVideo/FastWan2.2-TI2V-5B-FullAttn-Diffusers")
    assert "--origin fastwan" in capsys.readouterr().err


def resolved(flags):
    return causal_forcing.resolve_config(cli.parse(causal_forcing.Config, f"{SMALL} {flags}".split()))


@pytest.mark.parametrize("origin", origins.STREAMING)
def test_init_trains_as_the_origin_samples(origin, file, base):
    ours = causal_forcing.streaming_config(*resolved(f"--stage dmd --init {file} --model {base} --origin {origin}"))
    theirs = origins.STREAMING[origin]
    assert ours.sigmas + ours.first_sigmas == pytest.approx(theirs.sigmas + theirs.first_sigmas)
    assert replace(ours, sigmas=theirs.sigmas, first_sigmas=theirs.first_sigmas) == theirs


@pytest.mark.parametrize("origin", ["longlive-2", pytest.param("longlive-1", marks=pytest.mark.exhaustive)])
def test_dmd_from_a_released_lora_scores_with_the_bidirectional_base(origin, file, base, tmp_path, monkeypatch):
    faults.without_probe(monkeypatch)
    a, b = (f"base_model.model.blocks.0.self_attn.q.lora_{half}.weight" for half in "AB")
    torch.save({"generator_lora": {a: helpers.noise(4, 32), b: helpers.noise(32, 4)}}, tmp_path / "lora.pt")
    (tmp_path / "prompts.txt").write_text("red\n")
    flags = f"""{SMALL} --stage dmd --model {file} --base-model {base} --init {tmp_path}/lora.pt --origin {origin}
    --data {tmp_path}/prompts.txt --output {tmp_path}/run --steps 1 --generator-every 1 --sample-every 0 --rank 4
    --block-frames 1 --frames 9"""
    causal_forcing.main(cli.parse(causal_forcing.Config, flags.split()))
    assert yaml.safe_load((tmp_path / "run/config.yaml").read_text())["critic"] == str(base)
    assert resolved(f"--stage long --init {tmp_path}/run")[1].entry == "generator"
    _, spec, *_ = generate.build_all(generate.Config(prompt="", run=tmp_path / "run"))
    assert spec.entry == "generator"


def test_dmd_stops_rather_than_score_with_a_causal_model(file, base, tmp_path):
    dit = helpers.load(base)
    export.write(dit, dict(dit.named_parameters()), tmp_path, metadata=origins.STREAMING["self-forcing"].metadata())
    for flags, name in ((f"--model {tmp_path}/model", "critic"), (f"--model {base} --teacher {file}", "teacher")):
        with pytest.raises(UserError, match=f"is a causal model.*--{name}"):
            causal_forcing.Dmd.build(*resolved(f"--stage dmd {flags}"))


def test_an_origin_keeps_its_model_from_scoring_in_any_format(base, tmp_path):
    flags, single = "--stage dmd --origin self-forcing", tmp_path / "student.safetensors"
    save_file(authors.weights("generator"), single)
    assert resolved(f"{flags} --model {single} --base-model {base}")[0].critic == str(base)
    with pytest.raises(UserError, match=r"--model is causal.*--critic"):
        resolved(f"{flags} --model {base}")


def test_init_warns_of_a_foreign_file_and_refuses_an_origin_that_is_not_causal(file, base, capsys):
    resolved(f"--init {file} --model {base}")
    assert "--origin" in capsys.readouterr().err
    with pytest.raises(UserError, match="not causal"):
        resolved(f"--init {file} --model {base} --origin fastwan")


def test_converted_files_have_the_keys_and_the_one_rank_that_longlive_loads(file, base, tmp_path):
    def convert(name, flags):
        words = f"--model {file} --base-model {base} --to longlive --output {tmp_path}/{name} {flags}".split()
        convert_lora.main(cli.parse(convert_lora.Config, words))
        return torch.load(tmp_path / name)

    dit = wan.build(wan.read_spec(str(file), str(base)), ModelConfig(full=True)).load_weights("cpu")
    export.write(dit, dict(dit.named_parameters()), tmp_path / "run")
    whole = convert("whole.pt", f"--lora {tmp_path}/run")
    torch.testing.assert_close(whole, {"generator": authors.weights("generator_ema")})
    shapes = {"attn1.to_q": (32, 2, 32), "ffn.net.2": (32, 3, 48)}
    factors = {
        name: (helpers.noise(out, rank), helpers.noise(rank, size)) for name, (out, rank, size) in shapes.items()
    }
    keys = {f"blocks.1.{n}.lora_{h}.weight": x for n, pair in factors.items() for h, x in zip("BA", pair, strict=True)}
    torch.save(keys, tmp_path / "ours.pt")
    written = convert("lora.pt", f"--lora {tmp_path}/ours.pt")["generator_lora"]
    assert len(written) == 4
    for theirs, (up, down) in zip(("self_attn.q", "ffn.2"), factors.values(), strict=True):
        a, b = (written[f"base_model.model.blocks.1.{theirs}.lora_{half}.weight"] for half in "AB")
        assert len(a) == 3
        torch.testing.assert_close(b @ a, up @ down)
