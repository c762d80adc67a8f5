"""Checkpoints in every layout read as the same tensors under diffusers names."""

import argparse

import pytest
import torch
from diffusers import HunyuanVideoTransformer3DModel, WanTransformer3DModel
from diffusers.loaders import single_file_utils
from safetensors.torch import save_file

from reeltune.common.errors import UserError
from reeltune.common.models import hunyuan, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.models.hunyuan import key_map as hunyuan_keys
from reeltune.common.models.wan import key_map as wan_keys
from reeltune.common.weights.weight_files import open_weights
from tests import tiny, tiny_hunyuan
from tests.models.foreign_files import as_comfyui_holds_hunyuan, original_checkpoint, stamp

WAN, HUNYUAN = wan_keys.KEY_MAP, hunyuan_keys.KEY_MAP


@pytest.fixture(scope="module")
def model():
    return tiny.wan_transformer("i2v", pos_embed_seq_len=6)


@pytest.fixture
def original(model):
    return original_checkpoint(model.state_dict(), WAN)


def assert_reads_as(path, key_map, state):
    weights = open_weights(path, key_map)
    assert weights.shapes == {name: tuple(tensor.shape) for name, tensor in state.items()}
    assert all(torch.equal(weights[name], tensor) for name, tensor in state.items())


def test_wan_names_agree_with_diffusers_converter(model, original):
    assert original.keys() & model.state_dict().keys() == {"patch_embedding.weight", "patch_embedding.bias"}
    converted = single_file_utils.convert_wan_transformer_to_diffusers(original)
    converted["condition_embedder.image_embedder.pos_embed"] = converted.pop("img_emb.emb_pos")  # it has no rule
    torch.testing.assert_close(converted, dict(model.state_dict()), rtol=0, atol=0)


def test_hunyuan_names_agree_with_diffusers_converter(tmp_path):
    state = tiny_hunyuan.transformer(num_single_layers=0).state_dict()
    original = original_checkpoint(state, HUNYUAN)
    assert not original.keys() & state.keys()
    # The converter splits single-stream blocks only at the released width.
    with torch.device("meta"):
        wide = HunyuanVideoTransformer3DModel(num_layers=0, num_single_layers=1, mlp_ratio=0.01).state_dict()
    rows = {n: torch.randn(len(t), *[1] * (t.ndim - 1)).half() for n, t in wide.items() if n.startswith("single")}
    single = {name: values.expand(wide[name].shape) for name, values in rows.items()}
    original |= original_checkpoint(single, HUNYUAN)
    save_file(original, tmp_path / "m.safetensors")
    converted = single_file_utils.convert_hunyuan_video_transformer_to_diffusers(original)
    assert converted.keys() == state.keys() | single.keys()
    assert_reads_as(tmp_path / "m.safetensors", HUNYUAN, converted)


@pytest.mark.parametrize("shard", ["10GB", "20KB"])
@pytest.mark.parametrize("safe", [True, False])
def test_diffusers_folder(model, tmp_path, shard, safe):
    model.save_pretrained(tmp_path, max_shard_size=shard, safe_serialization=safe)
    assert_reads_as(tmp_path, WAN, model.state_dict())


@pytest.mark.parametrize("prefix", ["", "model.diffusion_model.", "model._fsdp_wrapped_module."])
def test_single_file(model, original, tmp_path, prefix):
    ignored = {"vae.conv.weight": torch.ones(1), "blocks.0.attn2.norm_added_q.weight": torch.ones(1)}
    save_file({prefix + name: tensor for name, tensor in original.items()} | ignored, tmp_path / "m.safetensors")
    assert_reads_as(tmp_path / "m.safetensors", WAN, model.state_dict())


def test_original_folder_keeps_layers_that_diffusers_lacks(model, original, tmp_path):
    extra = {"ref_conv.weight": torch.randn(32, 4, 2, 2), "blocks.1.to_gate_compress.bias": torch.randn(32)}
    save_file(original, tmp_path / "diffusion_pytorch_model-00001-of-00002.safetensors")
    save_file(extra, tmp_path / "diffusion_pytorch_model-00002-of-00002.safetensors")
    (tmp_path / "._diffusion_pytorch_model.safetensors").write_text("litter")
    assert_reads_as(tmp_path, WAN, model.state_dict() | extra)


@pytest.mark.parametrize("layout", ["tencent", "comfyui"])
def test_hunyuan_single_file_as_model(tmp_path, layout):
    base, other = tiny_hunyuan.hunyuan_folder(tmp_path / "base"), tiny_hunyuan.transformer(num_attention_heads=3)
    original = original_checkpoint(other.state_dict(), HUNYUAN)
    if layout == "tencent":
        torch.save({"module": original}, file := tmp_path / "mp_rank_00_model_states.pt")
    else:
        save_file({as_comfyui_holds_hunyuan(n): t for n, t in original.items()}, file := tmp_path / "m.safetensors")
    loaded = hunyuan.build(hunyuan.read_spec(str(file), str(base)), ModelConfig(full=True)).load_weights("cpu")
    torch.testing.assert_close(loaded.state_dict(), other.state_dict(), rtol=0, atol=0)
    with pytest.raises(UserError, match="not a whole Wan"):
        wan_keys.infer_config(open_weights(file, WAN).shapes)


def test_wan_single_file_as_model_has_the_base_models_heads(tiny_wan, tmp_path):
    other = tiny.wan_transformer(num_attention_heads=8, num_layers=1)  # as wide as one released head
    save_file(original_checkpoint(other.state_dict(), WAN), file := tmp_path / "m.safetensors")
    loaded = wan.build(wan.read_spec(str(file), str(tiny_wan)), ModelConfig(full=True)).load_weights("cpu")
    assert loaded.config.num_attention_heads == 8
    torch.testing.assert_close(loaded.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "config",
    [pytest.param({}, marks=pytest.mark.exhaustive), {"in_channels": 36, "image_dim": 1280, "added_kv_proj_dim": 5120}],
)
def test_wan_config_is_inferred_at_full_size(config):
    with torch.device("meta"):
        model = WanTransformer3DModel(**config, patch_size=[1, 2, 2])
    inferred = wan_keys.infer_config({name: tuple(t.shape) for name, t in model.state_dict().items()})
    assert inferred == {key: value for key, value in model.config.items() if not key.startswith("_")}


@pytest.mark.parametrize("key", ["scale_weight", "weight_scale"])
@pytest.mark.parametrize("scale", [torch.tensor(0.02), torch.rand(96, 1)], ids=["tensor", "rows"])
def test_scaled_fp8_is_dequantised(tmp_path, key, scale):
    layer, weight = "double_blocks.0.img_attn_qkv", torch.randn(96, 32).to(torch.float8_e4m3fn)
    notes = {"scaled_fp8": torch.zeros(2).to(weight.dtype), f"{layer}.scale_input": torch.ones(())}
    plain = {"final_layer.linear.weight": weight.clone()}
    save_file({f"{layer}.weight": weight, f"{layer}.{key}": scale} | notes | plain, tmp_path / "m.safetensors")
    names = [f"transformer_blocks.0.attn.to_{x}.weight" for x in "qkv"]
    expected = dict(zip(names, (weight.float() * scale).chunk(3), strict=True)) | {"proj_out.weight": weight.bfloat16()}
    assert_reads_as(tmp_path / "m.safetensors", HUNYUAN, expected)


FP8 = torch.ones(4, 64).to(torch.float8_e4m3fn)
BAD = {
    "block by block": lambda p: save_file({"a.weight": FP8, "a.weight_scale": torch.ones(4, 2)}, p / "m.safetensors"),
    "see a.scale_inv": lambda p: save_file({"a.weight": FP8, "a.scale_inv": torch.ones(1)}, p / "m.safetensors"),
    "see a.weight": lambda p: save_file({"a.weight": torch.ones(4, 4, dtype=torch.uint8)}, p / "m.safetensors"),
    "kept elsewhere": lambda p: torch.save({"a.weight": FP8}, p / "model_states.pt"),
    "could run code": lambda p: torch.save({"a": argparse.Namespace()}, p / "model_states.pt"),
    "named tensors": lambda p: torch.save([torch.ones(1)], p / "model_states.pt"),
    "git lfs pull": lambda p: (p / "m.safetensors").write_text("version https://git-lfs.github.com/spec/v1"),
    "cut short": lambda p: (p / "m.safetensors").write_bytes(b""),
    "several copies": lambda p: [save_file({"a": torch.ones(1)}, p / f"{name}.safetensors") for name in "xy"],
    "Upgrade": lambda p: save_file({"a": torch.ones(1)}, p / "m.safetensors", stamp(2)),
    "no transformer weights": lambda p: None,
    "gone.safetensors does not exist": lambda p: (p / "diffusion_pytorch_model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "gone.safetensors"}}'
    ),
}


@pytest.mark.parametrize("message", BAD)
def test_what_cannot_be_read_rightly_is_refused(tmp_path, message):
    BAD[message](tmp_path)
    with pytest.raises(UserError, match=message):
        open_weights(tmp_path, WAN)
