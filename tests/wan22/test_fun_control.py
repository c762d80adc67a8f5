"""Wan 2.2 Fun-Control from its published layout."""

import importlib
import json
import math
import shutil
import sys
from importlib.util import find_spec
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file

from benchmarks import full_size
from recipes import generate
from reeltune.common.errors import UserError
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.weights import hub
from tests import tiny, tiny_control
from tests.launch.compare import metrics
from tests.oracles import error

RAGGED = "--frames 17 --height 80 --width 80"


def read_spec(folder, **options):
    return wan.read_spec(str(folder), str(folder / "base"), **options)


@pytest.fixture(scope="module")
def diffsynth():
    """Its Wan pipeline's module. The packages that it imports for downloads and video files are left out."""
    if not find_spec("diffsynth"):
        pytest.skip("needs `pip install --no-deps diffsynth`")
    from transformers import Wav2Vec2Processor  # noqa: F401  (first, so that transformers sees what is really there)

    absent = [name for name in ("modelscope", "torchvision", "imageio", "ftfy") if not find_spec(name)]
    names = [name + part for name in absent for part in ("", ".transforms", ".v3")]
    sys.modules.update(dict.fromkeys(names, mock.MagicMock()))
    try:
        return importlib.import_module("diffsynth.pipelines.wan_video")
    finally:
        for name in names:
            del sys.modules[name]


@pytest.mark.parametrize("reference", [False, True])
@pytest.mark.parametrize(
    "expert", [pytest.param(wan.EXPERTS["high"], marks=pytest.mark.exhaustive), wan.EXPERTS["low"]], ids=wan.EXPERTS
)
def test_dense_forward_equals_diffsynth(diffsynth, fun_control, expert, reference):
    theirs = diffsynth.WanModel(
        dim=64, in_dim=tiny_control.IN_CHANNELS, ffn_dim=48, out_dim=tiny.CHANNELS, text_dim=tiny.TEXT_WIDTH,
        freq_dim=16, eps=1e-6, patch_size=(1, 2, 2), num_heads=2, num_layers=2, has_image_input=False,
        has_ref_conv=True, require_clip_embedding=False,
    )  # fmt: skip
    theirs.ref_conv = torch.nn.Conv2d(tiny.CHANNELS, 64, 2, 2)  # its class fixes 16 channels
    theirs.load_state_dict(load_file(fun_control / f"{expert.name}_model" / "diffusion_pytorch_model.safetensors"))
    ours = wan.build(read_spec(fun_control), ModelConfig(full=True), expert.component).load_weights("cpu")

    torch.manual_seed(0)
    latents, sigma = torch.randn(1, tiny.CHANNELS, 3, 6, 10), torch.tensor([0.63])
    given = {"text": torch.randn(1, 7, tiny.TEXT_WIDTH), "condition": torch.randn(1, 2 * tiny.CHANNELS + 4, 3, 6, 10)}
    given |= {"reference": torch.randn(1, tiny.CHANNELS, 1, 6, 10)} if reference else {}
    expected = diffsynth.model_fn_wan_video(
        theirs,
        latents=latents,
        timestep=1000 * sigma,
        context=F.pad(given["text"], (0, 0, 0, 505)),
        y=given["condition"],
        reference_latents=given.get("reference"),
    )
    assert error(ours(latents, sigma, given), expected) < 1e-5
    assert error(ours(latents, sigma.expand(1, 3), given), expected) < 1e-5


def test_condition_is_the_control_video_then_the_start_image(fun_control, wan_folders, tmp_path):
    torch.manual_seed(0)
    video, control = torch.randint(256, (2, 5, 16, 16, 3), dtype=torch.uint8)
    media = {"video": video, "control_video": control, "reference_image": control[2:3]}
    image_to_video = shutil.copytree(wan_folders("moe-i2v"), tmp_path / "i2v")
    shutil.copytree(fun_control / "base" / "vae", image_to_video / "vae", dirs_exist_ok=True)

    def encode(spec, media):
        with wan.Encoder(spec).video(torch.device("cpu")) as run:
            return run(media)

    plain, started = (encode(read_spec(fun_control, start_image=flag), media) for flag in (False, True))
    of_control, of_video, of_reference = (
        encode(wan.read_spec(str(image_to_video)), {"video": clip}) for clip in (control, video, control[2:3])
    )
    assert torch.equal(plain["condition"], F.pad(of_control["latents"], (0, 0, 0, 0, 0, 0, 0, tiny.CHANNELS + 4)))
    assert torch.equal(started["condition"], torch.cat([of_control["latents"], of_video["condition"]]))
    assert torch.equal(plain["reference"], of_reference["latents"])


def train_low_noise_sparse(train, model, clips, output, flags):
    """The job that gave NaN elsewhere. Its export must sample, and differently from the base model."""
    job = f"--base-model {model / 'base'} --experts low --sparsity 0.9 {RAGGED} --steps 4 --sample-every 4 {flags}"
    media = {"control_video": clips.with_name("clip1.mp4"), "reference_image": clips.with_name("subject.png")}
    prompts = output.with_name("prompts.json")
    prompts.write_text(json.dumps([{"caption": "a red square", "steps": 4, **media}], default=str))
    run = train(model, clips, f"{job} --prompts {prompts}")
    lines = metrics(run)
    assert len(lines) == 4 and all(math.isfinite(line["low_noise_loss"]) and line["grad_norm"] > 0 for line in lines)
    weights = load_file(next(run.glob("model/transformer_2/*.safetensors" if flags else "lora/low_noise/pytorch*")))
    assert all(values.isfinite().all() for values in weights.values())
    gates = [values for name, values in weights.items() if "to_gate_compress" in name]
    assert len(gates) == 4 and all(values.any() for values in gates)
    assert not (run / "lora" / "high_noise").exists()

    generate.main(generate.Config("a red square", output, run, steps=4, **media))
    return run


@pytest.mark.parametrize("flags", ["", pytest.param("--full", marks=pytest.mark.exhaustive)])
def test_low_noise_expert_trains_sparse_on_a_ragged_grid(train, fun_control, control_clips, tmp_path, flags):
    run = train_low_noise_sparse(train, fun_control, control_clips, tmp_path / "out.mp4", flags)
    before, after = (path.read_bytes() for path in sorted(run.glob("samples/*/00.mp4")))
    assert before != after
    assert (tmp_path / "out.mp4").read_bytes() == after  # generate.py finds the sparsity, gates and both experts


@pytest.mark.gpu
@pytest.mark.parametrize("flags", ["", "--full"])
def test_low_noise_expert_trains_on_the_triton_kernels(train, control_clips, tmp_path, flags):
    model = tiny_control.control_folder(tmp_path / "model", head_size=128)
    train_low_noise_sparse(train, model, control_clips, tmp_path / "out.mp4", flags)


def test_a_released_checkpoint_needs_no_base_model_and_is_checked_before_any_download(tmp_path, monkeypatch):
    base = full_size.write_configs("wan-1.3b", tmp_path / "base")
    asked = []
    monkeypatch.setattr(hub, "from_hub", lambda name, *_, **__: asked.append(name) or base)
    with monkeypatch.context() as patch:
        patch.setattr(tiny, "wan_folder", lambda path, **_: path.parent.mkdir())
        patch.setattr(tiny, "CHANNELS", 16)
        patch.setattr(tiny, "TEXT_WIDTH", 4096)
        patch.setattr(tiny_control, "IN_CHANNELS", 52)
        model = tiny_control.control_folder(tmp_path / "model", heads=1, head_size=128)
    spec = wan.read_spec(str(model))
    assert asked == ["Wan-AI/Wan2.2-I2V-A14B-Diffusers"]
    assert (spec.control, spec.needs_image, spec.boundary, spec.shift) == (True, False, 0.9, 5)
    wan.build(spec, ModelConfig())
    file = model / "low_noise_model" / "diffusion_pytorch_model.safetensors"
    save_file({name: values.clone() for name, values in load_file(file).items() if "ref_conv" not in name}, file)
    with pytest.raises(UserError, match=r"ref_conv\.weight is missing"):
        wan.build(spec, ModelConfig(), "transformer_2")


def test_mistakes(train, fun_control, clips, tmp_path):
    with pytest.raises(UserError, match="--base-model"):
        wan.read_spec(str(fun_control))
    with pytest.raises(UserError, match="control_video"):
        train(fun_control, clips, f"--base-model {fun_control / 'base'}")
    with pytest.raises(UserError, match="--control-video"):
        generate.main(generate.Config("a", tmp_path / "a.mp4", None, str(fun_control), str(fun_control / "base")))
    (tmp_path / "low_noise_model").mkdir()
    with pytest.raises(UserError, match="lacks high_noise_model"):
        wan.read_spec(str(tmp_path), str(fun_control / "base"))
