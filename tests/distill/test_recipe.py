"""recipes/dmd_distill.py in one process."""

import re
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from diffusers import WanPipeline, WanTransformer3DModel
from peft import LoraConfig
from safetensors.torch import load_file, save_file

from recipes import dmd_distill, generate, wan_lora
from reeltune.common.errors import UserError
from reeltune.common.run import cli
from reeltune.common.weights import lora_files
from tests import tiny
from tests.launch import compare, faults
from tests.oracles import error, stir, stock_wan_velocity

LORA = "lora/pytorch_lora_weights.safetensors"
SIZE = "--height 32 --width 32 --frames 9 --rank 4 --alpha 8 --lr 5e-3 --sample-every 0 --eval-every 0"


@pytest.fixture(autouse=True)
def no_probe(monkeypatch):
    """The memory probe would add steps to every short run, and to the calls that tests count."""
    faults.without_probe(monkeypatch)


@pytest.fixture(scope="module")
def prompts(tmp_path_factory):
    path = tmp_path_factory.mktemp("prompts") / "prompts.txt"
    path.write_text("a red square moving left\na ball\na green ball moving up\n")
    return path


@pytest.fixture
def distil(tiny_wan, clips, tmp_path):
    def distil(name, flags, model=tiny_wan, data=clips, recipe=dmd_distill):
        paths = ["--model", str(model), "--data", str(data), "--output", str(tmp_path / name)]
        recipe.main(cli.parse(recipe.Config, [*paths, *f"{SIZE} {flags}".split()]))
        return tmp_path / name

    return distil


def changes(path):
    """Each layer's weight change in a LoRA file."""
    tensors = load_file(path)
    return {key: tensors[key.replace("lora_A", "lora_B")] @ down for key, down in tensors.items() if "lora_A" in key}


def stock_network(folder, ours, adapter):
    """diffusers' dense transformer in float64, with one of our adapters or with none."""
    stock = WanTransformer3DModel.from_pretrained(folder, subfolder="transformer")
    if adapter:
        stock.add_adapter(LoraConfig(r=4, lora_alpha=8, target_modules=list(ours.lora_targets)), adapter)
        stock.load_state_dict({n: p for n, p in ours.named_parameters() if f".{adapter}." in n}, strict=False)
    stock.double()
    return lambda x, sigma, text: stock_wan_velocity(stock, x, sigma, text).double()


@pytest.mark.parametrize("sparse", [False, True])
def test_the_losses_equal_those_of_stock_models(distil, tiny_wan, clips, prompts, monkeypatch, sparse):
    made = []
    monkeypatch.setattr(dmd_distill.Distillation, "step", lambda self, step: made.append(self) or {})
    flags = "--steps 1 --batch-size 2 --guidance 3 --shift 4 --sigma-clamp 0.3 0.6"
    distil("run", flags + sparse * " --sparsity 0.75 --height 80 --width 80", data=prompts if sparse else clips)
    dmd, branch = made[0], dmd_distill.Branch((1.0, 0.757), 0.5, (0.0, 1.0))
    ours = stir(dmd.student.role_at(1).model)
    student, critic, teacher = (stock_network(tiny_wan, ours, adapter) for adapter in ("default", "critic", None))
    batch = next(iter(dmd.clips.at(1)))
    text, negative = batch.conditioning, {"text": dmd.clips.negative["text"].expand(2, -1, -1)}

    def scored(role):
        sample = dmd.sample(batch, branch, role).double()
        if not sparse:  # stock diffusers has no sparse student, but teacher and critic are dense either way
            given = 0.243 * batch.latents + 0.757 * batch.normal(f"{role} input")
            assert error(sample, given - 0.757 * student(given, torch.full((2,), 0.757), text)) < 1e-5
        uniform, noise = batch.uniform(f"{role} sigma"), batch.normal(f"{role} noise")
        unclamped = 4 * uniform / (1 + 3 * uniform)
        sigma = unclamped.clamp(0.3, 0.6)
        clamped.append(not torch.equal(sigma, unclamped))
        level = sigma.double().view(2, 1, 1, 1, 1)
        return sample, noise, sigma, level, (1 - level) * sample + level * noise

    with torch.no_grad():
        clamped = []
        sample, noise, sigma, level, noisy = scored("critic")
        expected = (critic(noisy, sigma, text) - (noise - sample)).square().mean()
        assert error(dmd.critic_loss(batch, branch).value, expected) < 1e-4

        sample, noise, sigma, level, noisy = scored("generator")
        real = noisy - level * (3 * teacher(noisy, sigma, text) - 2 * teacher(noisy, sigma, negative))
        fake = noisy - level * critic(noisy, sigma, text)
        gradient = (fake - real) / (sample - real).abs().mean((1, 2, 3, 4), keepdim=True)
        assert error(dmd.generator_loss(batch, branch).value, gradient.square().mean() / 2) < 1e-4
    assert any(clamped)


def test_each_role_updates_in_its_turn_and_the_base_never(distil, tiny_wan, monkeypatch):
    gradients, roles = [], {}
    update = dmd_distill.Role.update

    def watched(role, step, losses):
        roles[role.name] = role
        idle = [other for other in roles.values() if other is not role]
        before = [values.clone() for other in idle for *_, values in other.state()]
        down = role.model.get_parameter("blocks.0.attn1.to_q.lora_A.default.weight")
        hook = down.register_hook(lambda gradient: gradients.append((step, bool(gradient.any()))))
        stats = update(role, step, losses)
        hook.remove()
        after = [values for other in idle for *_, values in other.state()]
        assert all(torch.equal(*pair) for pair in zip(before, after, strict=True))
        return stats

    monkeypatch.setattr(dmd_distill.Role, "update", watched)
    lines = compare.metrics(distil("run", "--steps 10"))
    assert gradients == [(5, False), (10, True)]  # LoRA's down matrices have no gradient until the up ones have moved
    assert [line["step"] for line in lines if "generator_loss" in line] == [5, 10]
    assert all(line["critic_loss"] > 0 for line in lines)
    assert (lines[-1]["student_updates"], lines[-1]["critic_updates"]) == (2, 10)

    assert roles["student"].model is roles["critic"].model
    stored = load_file(tiny_wan / "transformer" / "diffusion_pytorch_model.safetensors")
    base = {n.replace("base_layer.", ""): p for n, p in roles["student"].model.named_parameters() if "lora_" not in n}
    assert base.keys() == stored.keys()
    assert all(torch.equal(p, stored[name]) and not p.requires_grad and p.grad is None for name, p in base.items())


@pytest.mark.parametrize("from_clips", [pytest.param(True, marks=pytest.mark.exhaustive), False])
def test_a_shared_base_trains_like_three_models(distil, tiny_wan, clips, prompts, from_clips):
    flags = "--steps 4 --generator-every 2 --save-every 2 --keep-checkpoints 0 --memory-plan recompute --batch-size 2"
    data = clips if from_clips else prompts
    separate = distil("separate", f"{flags} --teacher {tiny_wan} --critic {tiny_wan}", data=data)
    compare.assert_same_training(distil("shared", flags, data=data), separate)


@pytest.mark.parametrize(
    "flags",
    [
        pytest.param("", marks=pytest.mark.exhaustive),
        pytest.param("--full", marks=pytest.mark.exhaustive),
        "--sparsity 0.5 --sparsity-ramp 4",
    ],
)
def test_a_resume_is_exact_and_the_memory_probe_leaves_no_trace(distil, prompts, flags, monkeypatch, capsys):
    flags += " --generator-every 2 --ema-decay 0.5 --critic-lr 1e-3"
    whole = distil("whole", f"{flags} --steps 6", data=prompts)
    monkeypatch.undo()  # turns the probe on
    distil("parts", f"{flags} --steps 3", data=prompts)
    compare.assert_identical(distil("parts", f"{flags} --steps 6", data=prompts), whole)
    assert capsys.readouterr().out.count("Memory probe") == 2
    assert (compare.metrics(whole)[-1]["generator_lr"], compare.metrics(whole)[-1]["lr"]) == (5e-3, 1e-3)


@pytest.mark.exhaustive
def test_a_toy_run_started_with_the_first_suggestions_resumes_with_todays(tmp_path):
    first = "--timesteps 1000 940 300 --batch-size 4 --rank 32 --lr 2e-4 --shift 14"
    for flags in (f"{first} --steps 1", "--steps 2"):
        flags += f" --frames 5 --sample-every 0 --eval-every 0 --output {tmp_path}/run"
        dmd_distill.main(cli.parse(dmd_distill.Config, flags.split()))
    assert [line["critic_updates"] for line in compare.metrics(tmp_path / "run")] == [1, 2]


def test_style_and_student_leave_in_one_file(distil, tiny_wan):
    style = distil("style", "--steps 3", recipe=wan_lora)
    flags = "--steps 4 --generator-every 2 --export-every 1"
    run = distil("run", f"{flags} --style-lora {style}")
    assert error(changes(run / "exports" / "step-000001" / LORA), changes(style / LORA)) < 1e-6
    assert lora_files.read_metadata(run / "exports" / "step-000001")["timesteps"] == [1000, 757, 522]

    merged = WanPipeline.from_pretrained(tiny_wan)
    merged.load_lora_weights(style, weight_name=LORA)
    merged.fuse_lora()
    merged.unload_lora_weights()
    merged.save_pretrained(run.parent / "merged")
    on_merged = distil("on-merged", flags, model=run.parent / "merged")
    both, alone = changes(run / LORA), changes(on_merged / LORA)
    assert error({key: both[key] - change for key, change in changes(style / LORA).items()}, alone) < 1e-2


@pytest.mark.exhaustive
def test_a_resume_refuses_a_style_that_changed(distil):
    style = distil("style", "--steps 1", recipe=wan_lora)
    distil("run", f"--steps 1 --style-lora {style}")
    distil("style", "--steps 2", recipe=wan_lora)
    with pytest.raises(UserError, match="--style-lora"):
        distil("run", f"--steps 2 --style-lora {style}")


def test_a_style_that_cannot_be_exported_is_refused(distil, tmp_path):
    with pytest.raises(UserError, match="needs sparse attention"):
        distil("dense", f"--style-lora {distil('sparse', '--steps 1 --sparsity 0.5', recipe=wan_lora)}")
    save_file({"diffusion_model.blocks.0.self_attn.q.diff_b": torch.ones(32)}, tmp_path / "bias.safetensors")
    with pytest.raises(UserError, match="also changes whole weights"):
        distil("biased", f"--style-lora {tmp_path}/bias.safetensors")


def test_a_single_file_serves_as_the_teacher(distil, tiny_wan):
    file = tiny_wan / "transformer" / "diffusion_pytorch_model.safetensors"
    runs = [
        distil(str(i), f"--steps 2 --generator-every 2 {flags}") for i, flags in enumerate(["", f"--teacher {file}"])
    ]
    compare.assert_identical(*runs)


def test_two_experts_are_routed_by_timestep(distil, wan_folders, prompts, monkeypatch):
    monkeypatch.undo()  # turns the probe on, so that its steps are checked too
    served = set()
    forward = dmd_distill.wan.WanTransformer.forward

    def watched(dit, latents, sigma, *args, **kwargs):
        served.update((dit.component, bool(level >= 0.875), kwargs["adapters"][-1]) for level in sigma)
        return forward(dit, latents, sigma, *args, **kwargs)

    monkeypatch.setattr(dmd_distill.wan.WanTransformer, "forward", watched)
    run = distil("run", "--steps 12 --generator-every 1 --batch-size 4", wan_folders("moe"), prompts)
    sides = ("transformer", True), ("transformer_2", False)
    assert served == {(*side, adapter) for side in sides for adapter in ("default", "critic", "style")}
    updates = compare.updates(compare.checkpoints(run)[-1])
    assert all(updates.values()) and sum(updates.values()) == 24 and len(updates) == 4
    assert all((run / "lora" / expert / Path(LORA).name).is_file() for expert in ("high_noise", "low_noise"))


@pytest.mark.exhaustive
def test_a_larger_teacher_and_the_5b(distil, wan_folders, tmp_path):
    teacher = tiny.wan_folder(tmp_path / "teacher", "ti2v", seed=1, num_attention_heads=3)
    runs = [
        distil(str(i), f"--steps 5 {flags}", wan_folders("ti2v"))
        for i, flags in enumerate(["", f"--teacher {teacher}"])
    ]
    own, other = (compare.metrics(run)[-1] for run in runs)
    assert other["generator_loss"] > 2 * own["generator_loss"] > 0


def frames(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def test_samples_generate_and_the_documented_stock_code_agree(distil, tiny_wan, tmp_path, monkeypatch):
    (tmp_path / "one.txt").write_text("a red square")
    flags = f"--steps 2 --generator-every 1 --sample-every 2 --eval-every 2 --prompts {tmp_path}/one.txt"
    run = distil("run", flags)
    assert compare.metrics(run)[-1]["motion"] > 0 and compare.metrics(run)[-1]["train_clips_loss"] > 0

    written = []
    write_video = generate.data.write_video
    monkeypatch.setattr(generate.data, "write_video", lambda *args: (written.append(args[1]), write_video(*args)))
    generate.main(
        cli.parse(generate.Config, [*f"--run {run} --output {tmp_path}/out.mp4 --prompt".split(), "a red square"])
    )
    assert np.array_equal(frames(tmp_path / "out.mp4"), frames(run / "samples" / "step-000002" / "00.mp4"))

    page = (Path(__file__).parents[2] / "docs" / "dmd.md").read_text()
    scope = {}
    exec(re.search(r"```python\n(.*?)```", page, re.DOTALL)[1], scope)
    pipeline = WanPipeline.from_pretrained(tiny_wan)
    pipeline.load_lora_weights(run, weight_name=LORA)
    noise = generate.rng.generator(0, "sample", 0)
    video = scope["sample_student"](pipeline, "a red square", 9, 32, 32, generator=noise)
    assert np.abs(255 * video - written[0].numpy()).max() < 0.6


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--timesteps 900 500", "start at 1000"),
        ("--timesteps 1000 500 700", "and fall"),
        ("--sigma-clamp 20 980", "between 0 and 1"),
        ("--guidance 0", "--guidance is 0.0; it must be at least 1"),
        ("--generator-every 0", "--generator-every is 0"),
        ("--teacher /no/such/model", "--teacher /no/such/model"),
        ("--critic {ti2v}", "--critic .* other latents"),
        ("--teacher {i2v}", "--teacher .* other inputs"),
        ("--model {moe} --timesteps 1000 900", "below 875"),
    ],
)
def test_mistakes_are_named_before_any_work(distil, wan_folders, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        distil("run", re.sub(r"\{(\w+)\}", lambda name: str(wan_folders(name[1])), flags))
    assert not (tmp_path / "run").exists()
