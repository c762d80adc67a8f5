"""Two experts: their noise levels, turns, files and samples."""

import json
import shutil

import pytest
import torch
from diffusers import WanPipeline

from recipes import generate, wan_lora
from recipes import wan22_moe_low_high_noise as recipe
from reeltune.common import data
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import cli
from tests import tiny
from tests.launch import compare
from tests.models.test_wan_forward import inputs
from tests.oracles import error, stock_wan_velocity


@pytest.fixture(scope="module")
def moe(wan_folders):
    return wan_folders("moe")


@pytest.fixture(scope="module")
def both(train, moe, clips):
    return train(moe, clips, "--steps 6 --switch-every 2 --eval-every 6 --sample-every 6")


@pytest.fixture(scope="module")
def separate(train, moe, clips):
    return {"high": train(moe, clips, "--experts high"), "low": train(moe, clips, "--experts low --full")}


def velocities(cfg):
    """What each expert of generate.py's model predicts."""
    _, _, dits, _ = generate.build_all(cfg)
    return [dit.load_weights("cpu")(*inputs("t2v")[0]) for dit in dits.values()]


@pytest.mark.parametrize("density", ["uniform", "logit-normal"])
@pytest.mark.parametrize("shift", [1, 5, 12])
@pytest.mark.parametrize(("variant", "boundary"), [("moe", 875), ("moe-i2v", 900)])
def test_draws_never_cross_the_boundary(wan_folders, variant, boundary, shift, density):
    spec, cfg = wan.read_spec(str(wan_folders(variant))), recipe.Config(shift=shift, timestep_sampling=density)
    uniform = torch.rand(10_000, generator=torch.Generator().manual_seed(0))
    uniform[:2] = torch.tensor([0, 1 - 2**-24])
    high, low = (1000 * recipe.draw_sigma(cfg, spec, expert, uniform) for expert in wan.EXPERTS.values())
    assert boundary <= high.min() < boundary + 1 and 990 < high.max() <= 1000
    assert 0 <= low.min() < 10 and boundary - 1 < low.max() < boundary
    if density == "uniform":  # the shift shapes the draws within each range too
        edge = boundary / (1000 * shift - (shift - 1) * boundary)
        assert low.median().item() == pytest.approx(1000 * shift * edge / (2 + (shift - 1) * edge), rel=0.03)


def test_training_hands_each_expert_only_its_own_levels(train, moe, clips, tmp_path, monkeypatch):
    model = shutil.copytree(moe, tmp_path / "model")
    index = json.loads((model / "model_index.json").read_text())
    (model / "model_index.json").write_text(json.dumps(index | {"boundary_ratio": 0.6}))
    levels, flow_loss = {"transformer": [], "transformer_2": []}, recipe.flow_loss

    def recording(dit, batch, sigma):
        levels[dit.component] += sigma.tolist()
        return flow_loss(dit, batch, sigma)

    monkeypatch.setattr(recipe, "flow_loss", recording)
    train(model, clips, "--switch-every 1 --batch-size 32 --eval-every 2")
    assert 0.5 < max(levels["transformer_2"]) < 0.6 <= min(levels["transformer"]) < 0.8


def test_experts_alternate_and_log_their_own_losses(both):
    lines = compare.metrics(both)
    assert ["high_noise_loss" in line for line in lines] == [True, True, False, False, True, True]
    assert all(line["loss"] == line.get("high_noise_loss", line.get("low_noise_loss")) for line in lines)
    assert {"high_noise_train_clips_loss", "low_noise_train_clips_loss"} <= lines[-1].keys()
    assert compare.updates(compare.checkpoints(both)[-1]) == {"high_noise": 4, "low_noise": 2}


def test_a_resume_in_the_middle_of_a_turn_changes_nothing(train, moe, clips, both):
    run = train(moe, clips, "--steps 3 --switch-every 2")
    train(moe, clips, "--steps 6 --switch-every 2", run)
    assert error(compare.exported(run), compare.exported(both)) == 0
    with pytest.raises(UserError, match="--experts"):
        train(moe, clips, "--steps 8 --experts low", run)


@pytest.mark.parametrize("which", [0, 1])
def test_each_file_changes_only_its_own_transformer_in_the_stock_pipeline(moe, both, which):
    def predictions():
        return [stock_wan_velocity(dit, *inputs("t2v")[0]) for dit in (pipeline.transformer, pipeline.transformer_2)]

    pipeline = WanPipeline.from_pretrained(moe)
    before = predictions()
    assert error(*before) > 0.5
    folder = both / "lora" / ("high_noise", "low_noise")[which]
    pipeline.load_lora_weights(folder, weight_name="pytorch_lora_weights.safetensors", load_into_transformer_2=which)
    after = predictions()
    assert torch.equal(after[1 - which], before[1 - which])
    assert error(after[which], before[which]) > 1e-2
    assert error(after[which], velocities(generate.Config("", run=both))[which]) < 1e-5


def test_sampler_equals_the_stock_pipeline(moe):
    spec = wan.read_spec(str(moe))
    dits = [wan.build(spec, ModelConfig(full=True), name).load_weights("cpu") for name in spec.transformers]
    size = {"height": 32, "width": 32}
    (prompt,) = data.encode_prompts(wan.Encoder(spec), torch.device("cpu"), ["a red ball"], frames=5, **size)
    noise = torch.Generator().manual_seed(0)
    ours = wan.Sampler(spec, *dits)(prompt.conditioning, prompt.negative, prompt.latent_shape, noise, steps=6)

    pipeline = WanPipeline.from_pretrained(moe)
    pipeline.scheduler = type(pipeline.scheduler).from_config(pipeline.scheduler.config, flow_shift=12.0)
    settings = {"num_inference_steps": 6, "guidance_scale": 4.0, "guidance_scale_2": 3.0, "output_type": "latent"}
    expected = pipeline("a red ball", num_frames=5, generator=noise.manual_seed(0), **size, **settings).frames
    assert pipeline.scheduler.timesteps[-1] < 875
    assert error(ours, expected) < 1e-4


def test_generate_combines_a_lora_run_and_a_full_run(moe, separate, tmp_path):
    base = velocities(generate.Config("", model=str(moe)))
    high, low = (velocities(generate.Config("", run=run)) for run in separate.values())
    assert torch.equal(high[1], base[1]) and torch.equal(low[0], base[0])
    assert error(high[0], base[0]) > 1e-2 and error(low[1], base[1]) > 1e-2

    cfg = generate.Config(
        "a", tmp_path / "a.mp4", high_noise_run=separate["high"], low_noise_run=separate["low"], steps=4
    )
    assert all(map(torch.equal, velocities(cfg), (high[0], low[1])))
    generate.main(cfg)
    assert (tmp_path / "a.mp4").stat().st_size


def test_generate_takes_one_expert_from_a_run_that_trained_both(moe, both):
    base, trained = velocities(generate.Config("", model=str(moe))), velocities(generate.Config("", run=both))
    file = both / "lora" / "low_noise" / "comfyui.safetensors"
    for flags in ({"low_noise_run": both}, {"model": str(moe), "low_noise_lora": (file,)}):
        assert all(map(torch.equal, velocities(generate.Config("", **flags)), (base[0], trained[1])))


def test_init_lora_gives_each_expert_its_own(train, moe, clips, both):
    run = train(moe, clips, f"--init-lora {both} --switch-every 1 --lr 1e-9")
    assert error(compare.exported(run), compare.exported(both)) < 1e-5


@pytest.mark.parametrize("flags", [pytest.param("", marks=pytest.mark.exhaustive), "--full"])
def test_one_transformer_serves_as_both_experts(train, tiny_wan, clips, flags):
    run = train(tiny_wan, clips, f"--switch-every 1 {flags}")
    assert error(*velocities(generate.Config("", run=run))) > 1e-2
    if flags:
        assert WanPipeline.from_pretrained(run / "model").config.boundary_ratio == 0.875


def test_the_default_model_is_the_toy_as_both_experts(clips, tmp_path):
    flags = f"--data {clips} --output {tmp_path} --steps 2 --switch-every 1 --sample-every 0 --eval-every 0"
    recipe.main(cli.parse(recipe.Config, f"{flags} --height 32 --width 32 --frames 9".split()))
    assert sorted(path.name for path in tmp_path.glob("lora/[!.]*")) == ["high_noise", "low_noise"]


@pytest.mark.exhaustive
def test_image_to_video_trains_and_samples(train, wan_folders, clips):
    run = train(wan_folders("moe-i2v"), clips, "--switch-every 1 --sample-every 2")
    before, after = (path.read_bytes() for path in sorted(run.glob("samples/*/00.mp4")))
    assert before != after


def test_mistakes(train, moe, clips, both, separate, tmp_path):
    file = both / "lora" / "low_noise" / "comfyui.safetensors"
    for flags, message in [
        ("--switch-every 0", "--switch-every"),
        ("--shift 0", "--shift"),
        (f"--init-lora {file}", "only one expert"),
    ]:
        with pytest.raises(UserError, match=message):
            train(moe, clips, flags)
    with pytest.raises(UserError, match="wan22_moe_low_high_noise"):
        train(moe, clips, recipe=wan_lora)
    with pytest.raises(UserError, match="--low-noise-lora"):
        velocities(generate.Config("", model=str(moe), lora=(file,)))
    with pytest.raises(UserError, match="did not train the low-noise"):
        velocities(generate.Config("", low_noise_run=separate["high"]))
    other = train(tiny.wan_folder(tmp_path, "moe-i2v"), clips, "--experts low --steps 1")
    with pytest.raises(UserError, match="different kinds of model"):
        velocities(generate.Config("", high_noise_run=both, low_noise_run=other))
