"""--text-encoder, --vae, --image-encoder and --low-noise-model. DiffSynth-Studio has the authors' modules and names."""

import json
import shutil
from dataclasses import replace

import pytest
import torch
from diffusers import AutoencoderKLHunyuanVideo, WanPipeline
from huggingface_hub import constants
from safetensors.torch import load_file, save_file
from transformers import CLIPVisionConfig, UMT5Config

from benchmarks import full_size
from recipes import convert_lora, generate, wan_lora
from recipes import wan22_moe_low_high_noise as moe_recipe
from reeltune.common.errors import UserError
from reeltune.common.models import families, hunyuan, wan
from reeltune.common.models.config import ModelConfig, ModelFiles, read_spec
from reeltune.common.models.hunyuan import encoder_key_map as hunyuan_encoders
from reeltune.common.models.wan import encoder_key_map as wan_encoders
from reeltune.common.models.wan.key_map import KEY_MAP
from reeltune.common.run import cli
from reeltune.common.weights import export, hub, lora_files
from reeltune.common.weights.component_files import SingleFile
from tests import tiny_hunyuan
from tests.models.foreign_files import (
    as_comfyui_holds_hunyuans_vae,
    as_scaled_fp8,
    diffsynth_module,
    original_checkpoint,
    sparse_file,
)

CPU = torch.device("cpu")
WEIGHTS = "diffusion_pytorch_model.safetensors"


def stirred(module):
    """Ones and zeros would hide two weights that changed places."""
    for parameter in module.requires_grad_(False).eval().parameters():
        parameter.add_(0.1 * torch.randn_like(parameter))
    return module


def loaded(component, state, config, folder):
    torch.save(state, folder / "weights.pth")
    (folder / "config.json").write_text(json.dumps(config))
    return SingleFile(component, folder / "weights.pth", folder / "config.json").load(torch.float32).eval()


@pytest.mark.parametrize("version", ["2.1", "2.2"])
def test_wans_own_vae_file(tmp_path, version):
    theirs = diffsynth_module("wan_video_vae")
    config = {"base_dim": 4, "z_dim": 4}
    if version == "2.1":
        original = stirred(theirs.VideoVAE_(dim=4, z_dim=4))
    else:
        original = stirred(theirs.VideoVAE38_(dim=4, z_dim=4, dec_dim=8))
        config |= {"decoder_base_dim": 8, "is_residual": True, "patch_size": 2, "in_channels": 12, "out_channels": 12}
    ours = loaded(wan_encoders.VAE, original.state_dict(), config, tmp_path)
    pixels, unscaled = torch.randn(1, 3, 5, 16, 16), [torch.zeros(4), torch.ones(4)]
    with torch.no_grad():
        latents = original.encode(pixels, unscaled)
        torch.testing.assert_close(ours.encode(pixels).latent_dist.mean, latents, atol=1e-4, rtol=1e-4)
        decoded = original.decode(latents, unscaled).clamp(-1, 1)
        torch.testing.assert_close(ours.decode(latents).sample, decoded, atol=1e-4, rtol=1e-4)


def test_wans_own_umt5_file(tmp_path):
    theirs = diffsynth_module("wan_video_text_encoder")
    original = stirred(theirs.WanTextEncoder(vocab=32, dim=16, dim_attn=16, dim_ffn=24, num_heads=2, num_layers=2))
    config = UMT5Config(vocab_size=32, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2).to_dict()
    ours = loaded(wan_encoders.UMT5, original.state_dict(), config, tmp_path)
    ours.encoder.embed_tokens = ours.shared
    ids = torch.randint(32, (1, 7))
    torch.testing.assert_close(ours(ids).last_hidden_state, original(ids), atol=1e-4, rtol=1e-4)


def test_wans_own_clip_file(tmp_path):
    theirs = diffsynth_module("wan_video_image_encoder")
    original = stirred(theirs.VisionTransformer(16, 8, 8, out_dim=4, num_heads=2, num_layers=3, activation="gelu"))
    state = {f"visual.{name}": tensor for name, tensor in original.state_dict().items()} | {"log_scale": torch.ones(())}
    sizes = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = CLIPVisionConfig(**sizes, image_size=16, patch_size=8, hidden_act="gelu").to_dict()
    pixels = torch.randn(1, 3, 16, 16)
    hidden = loaded(wan_encoders.CLIP, state, config, tmp_path)(pixels, output_hidden_states=True).hidden_states[-2]
    torch.testing.assert_close(hidden, original(pixels, use_31_block=True), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("layout", ["comfyui", "tencent"])
def test_hunyuans_vae_file(tmp_path, layout):
    vae = stirred(AutoencoderKLHunyuanVideo(block_out_channels=(2, 4, 6, 6), layers_per_block=1, norm_num_groups=2))
    state = vae.state_dict()
    prefixed = {"state_dict": {f"vae.{name}": tensor for name, tensor in state.items()}}
    file = as_comfyui_holds_hunyuans_vae(state) if layout == "comfyui" else prefixed
    assert layout != "comfyui" or file["decoder.up.0.block.0.nin_shortcut.conv.weight"].shape[:2] == (2, 4)
    torch.testing.assert_close(loaded(hunyuan_encoders.VAE, file, dict(vae.config), tmp_path).state_dict(), state)


def without_weights(folder, copy, *components):
    shutil.copytree(folder, copy)
    for path in (path for component in components for path in (copy / component).glob("*.safetensors")):
        path.unlink()
    return str(copy)


def text_error(family, one, other):
    results = []
    for spec in (one, other):
        with family.Encoder(spec).text(CPU) as encode:
            results += encode(["a red square moving left"])
    return max(((results[0][name] - value).norm() / value.norm()).item() for name, value in results[1].items())


@pytest.mark.parametrize(("form", "tolerance"), [("fp16", 2e-3), ("scale_weight", 0.1), ("weight_scale", 0.1)])
def test_comfyuis_umt5(tiny_wan, tmp_path, form, tolerance):
    state = load_file(tiny_wan / "text_encoder/model.safetensors")
    halves = {name: tensor.half() for name, tensor in state.items()} | {"spiece_model": torch.ones(9).byte()}
    save_file(halves if form == "fp16" else as_scaled_fp8(state, form), file := tmp_path / "umt5_xxl.safetensors")
    model = without_weights(tiny_wan, tmp_path / "model", "text_encoder")
    spec, stock = wan.read_spec(model, files=ModelFiles(text_encoder=(file,))), wan.read_spec(str(tiny_wan))
    assert 0 < text_error(wan, spec, stock) < tolerance
    assert wan.Encoder(spec).text_identity != wan.Encoder(stock).text_identity
    assert wan.Encoder(spec).video_identity == wan.Encoder(stock).video_identity
    copied = wan.read_spec(model, files=ModelFiles(text_encoder=(shutil.copy(file, tmp_path / "copy"),)))
    assert wan.Encoder(copied).text_identity == wan.Encoder(spec).text_identity


def test_comfyuis_llama_and_clip_in_either_order(tmp_path):
    folder = tiny_hunyuan.hunyuan_folder(tmp_path / "stock")
    llama, clip = (load_file(folder / name / "model.safetensors") for name in ("text_encoder", "text_encoder_2"))
    save_file({f"model.{name}": tensor for name, tensor in llama.items()}, tmp_path / "llava_llama3")
    extras = {"text_projection.weight": torch.ones(8, 8), "text_model.embeddings.position_ids": torch.arange(77)}
    save_file({f"text_model.{n.removeprefix('text_model.')}": t for n, t in clip.items()} | extras, tmp_path / "clip_l")
    model = without_weights(folder, tmp_path / "model", "text_encoder", "text_encoder_2")
    spec = hunyuan.read_spec(model, files=ModelFiles(text_encoder=(tmp_path / "clip_l", tmp_path / "llava_llama3")))
    assert text_error(hunyuan, spec, hunyuan.read_spec(str(folder))) < 1e-6


def test_a_full_export_is_a_whole_pipeline(tiny_wan, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    files = ModelFiles(text_encoder=(tiny_wan / "text_encoder/model.safetensors",), vae=tiny_wan / "vae" / WEIGHTS)
    spec = wan.read_spec(without_weights(tiny_wan, tmp_path / "base", "text_encoder", "vae"), files=files)
    model = wan.build(spec, ModelConfig(full=True))
    export.write(model, model.files(), tmp_path / "run")
    ours, stock = WanPipeline.from_pretrained(tmp_path / "run/model"), WanPipeline.from_pretrained(tiny_wan)
    for name in ("text_encoder", "vae", "transformer"):
        torch.testing.assert_close(getattr(ours, name).state_dict(), getattr(stock, name).state_dict(), rtol=0, atol=0)


def test_a_wrong_file_is_named_at_once(tiny_wan, wan_folders, tmp_path):
    text, vae = tiny_wan / "text_encoder/model.safetensors", tiny_wan / "vae" / WEIGHTS
    state = load_file(text)
    save_file(state | {"shared.weight": torch.ones(8, 16)}, tmp_path / "t5")
    save_file(state | {"encoder.block.1.layer.0.layer_norm.weight": torch.ones(16)}, tmp_path / "deeper")
    for message, files in {
        "--vae .*gone: no such file": ModelFiles(vae=tmp_path / "gone"),
        "--vae .* is not the AutoencoderKLWan": ModelFiles(vae=wan_folders("ti2v") / "vae" / WEIGHTS),
        "--text-encoder .* shared.weight is missing": ModelFiles(text_encoder=(vae,)),
        r"shared.weight is \[8, 16\], not \[32, 16\]": ModelFiles(text_encoder=(tmp_path / "t5",)),
        "block.1.* has no place": ModelFiles(text_encoder=(tmp_path / "deeper",)),
        "two files": ModelFiles(text_encoder=(text, text)),
        "has no image_encoder": ModelFiles(image_encoder=text),
    }.items():
        with pytest.raises(UserError, match=message):
            wan.read_spec(str(tiny_wan), files=files)


def test_a_flag_that_would_be_ignored_is_refused(tiny_wan):
    class Outside:
        def read_spec(self, model, base_model=None, start_image=False):
            return wan.read_spec(model)

    cfg = ModelConfig(str(tiny_wan), vae=tiny_wan / "vae" / WEIGHTS)
    cfg.check_files_used(read_spec(wan, cfg))
    with pytest.raises(UserError, match="does not read --vae"):
        cfg.check_files_used(read_spec(Outside(), replace(cfg, vae=None)))
    with pytest.raises(UserError, match="does not take --vae"):
        read_spec(Outside(), cfg)


@pytest.fixture
def experts(wan_folders, tmp_path):
    """The two-expert pipeline, and its experts as ComfyUI's files."""
    folder, files = wan_folders("moe"), [tmp_path / f"wan2.2_t2v_{which}_noise.safetensors" for which in wan.EXPERTS]
    for expert, file in zip(wan.EXPERTS.values(), files, strict=True):
        save_file(original_checkpoint(load_file(folder / expert.component / WEIGHTS), KEY_MAP), file)
    return folder, *files


def test_two_files_train_as_the_pipeline_does(experts, clips, tmp_path):
    def train(name, flags):
        flags += " --height 32 --width 32 --frames 5 --rank 2 --steps 2 --switch-every 1 --eval-every 0"
        flags += f" --sample-every 0 --data {clips} --output {tmp_path / name}"
        moe_recipe.main(cli.parse(moe_recipe.Config, flags.split()))
        return [load_file(tmp_path / name / "lora" / e.name / lora_files.COMFYUI_FILE) for e in wan.EXPERTS.values()]

    folder, high, low = experts
    from_files = train("files", f"--model {high} --low-noise-model {low} --base-model {folder}")
    torch.testing.assert_close(from_files, train("pipeline", f"--model {folder}"), rtol=0, atol=0)
    with pytest.raises(UserError, match=r"has two experts.*--low-noise-model"):
        train("one", f"--model {high} --base-model {folder}")


def test_two_files_merge(experts, tmp_path):
    folder, high, low = experts
    save_file({"diffusion_model.head.head.diff_b": torch.ones(16)}, tmp_path / "in")
    flags = {"model": str(high), "low_noise_model": low, "base_model": str(folder), "expert": "low"}
    convert_lora.main(convert_lora.Config(tmp_path / "in", tmp_path / "merged", "merged", **flags))
    for component, change in (("transformer", 0), ("transformer_2", 1)):
        before, after = (load_file(path / component / WEIGHTS) for path in (folder, tmp_path / "merged"))
        assert torch.equal(after["proj_out.bias"], before["proj_out.bias"] + change)


def test_experts_that_do_not_belong_together(experts, wan_folders, tmp_path, capsys):
    folder, high, low = experts
    for message, file in {
        "same weights": shutil.copy(high, tmp_path / "copy"),
        "in_channels 12": wan_folders("moe-i2v") / "transformer_2",
        "no such file": tmp_path / "gone",
    }.items():
        with pytest.raises(UserError, match=f"--low-noise-model .*{message}"):
            wan.read_spec(str(high), str(folder), files=ModelFiles(low_noise_model=file))
    wan.read_spec(str(low), str(folder), files=ModelFiles(low_noise_model=high))
    assert "swapped" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("size", "config", "outcome"),
    [
        ("wan-1.3b", {}, "Wan2.1-T2V-1.3B"),
        ("wan-5b", {}, "Wan2.2-TI2V-5B"),
        ("wan-14b", {"in_channels": 36, "image_dim": 1280}, "Wan2.1-I2V-14B"),
        ("wan-14b", {"in_channels": 36, "image_dim": 1280, "pos_embed_seq_len": 514}, "Wan2.1-FLF2V"),
        ("wan-14b", {"in_channels": 36}, r"as --low-noise-model\.$"),
        ("wan-14b", {}, "--low-noise-model. If it is Wan 2.1, pass --base-model"),
    ],
)
def test_a_file_of_released_size_finds_its_pipeline(tmp_path, monkeypatch, size, config, outcome):
    def from_hub(name, *args, **options):
        raise UserError(name)

    with torch.device("meta"):
        state = wan.WanTransformer(**full_size.WAN[size] | config | {"num_layers": 1}).state_dict()
    file = sparse_file(tmp_path / "m.safetensors", {n: t.shape for n, t in original_checkpoint(state, KEY_MAP).items()})
    monkeypatch.setattr(hub, "from_hub", from_hub)
    with pytest.raises(UserError, match=outcome):
        wan.read_spec(str(file))


def test_a_hunyuan_file_of_released_size_finds_its_family_and_pipeline(tmp_path, monkeypatch):
    base = full_size.write_hunyuan_configs(tmp_path / "base")
    monkeypatch.setattr(hub, "from_hub", lambda name, *_, **__: {"hunyuanvideo-community/HunyuanVideo": base}[name])
    with torch.device("meta"):
        state = hunyuan.HunyuanTransformer(num_layers=1, num_single_layers=1).state_dict()
    original = original_checkpoint(state, hunyuan.HunyuanTransformer.naming)
    file = str(sparse_file(tmp_path / "m.safetensors", {name: tensor.shape for name, tensor in original.items()}))
    spec = families.of(file).read_spec(file)
    assert (spec.family, spec.name, spec.config["num_layers"]) == ("hunyuan", "m.safetensors", 1)


def test_the_released_vae_has_a_place_for_every_name():
    theirs = diffsynth_module("wan_video_vae")
    for name, cls in (("wan-1.3b", theirs.VideoVAE_), ("wan-5b", theirs.VideoVAE38_)):
        with torch.device("meta"):
            original, vae = cls(), full_size.wan_vae(name)
        renamed = wan_encoders.VAE.rename(original.state_dict(), vae.config)
        assert {n: t.shape for n, t in renamed.items()} == {n: t.shape for n, t in vae.state_dict().items()}


@pytest.mark.exhaustive
@pytest.mark.parametrize("full", ["", "--full"])
def test_a_run_on_single_files_samples_as_one_on_the_pipeline(wan_folders, clips, tmp_path, monkeypatch, full):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    folder, parts = wan_folders("flf-i2v"), ("text_encoder", "vae", "image_encoder")
    files = [f"--{part.replace('_', '-')} {next((folder / part).glob('*.safetensors'))}" for part in parts]
    save_file(original_checkpoint(load_file(folder / "transformer" / WEIGHTS), KEY_MAP), tmp_path / "flf2v")
    base = without_weights(folder, tmp_path / "base", "transformer", *parts)
    videos = []
    monkeypatch.setattr(wan.Sampler, "decode", recording(wan.Sampler.decode, videos))
    for name, model in (("files", f"{tmp_path}/flf2v --base-model {base} {' '.join(files)}"), ("pipeline", folder)):
        flags = f"--model {model} {full} --data {clips} --output {tmp_path / name} --height 32 --width 32 --frames 5"
        wan_lora.main(cli.parse(wan_lora.Config, f"{flags} --steps 1 --eval-every 0 --sample-every 0".split()))
        flags = f"--run {tmp_path / name} --prompt a --image {clips}/clip0.mp4 --last-image {clips}/clip1.mp4"
        generate.main(cli.parse(generate.Config, f"{flags} --steps 2 --output {tmp_path / name}.mp4".split()))
        assert (tmp_path / name / "model/comfyui.safetensors").is_file() == bool(full)
    assert len(videos) == 2 and torch.equal(*videos)


def recording(decode, latents):
    return lambda sampler, sample: latents.append(sample) or decode(sampler, sample)
