"""Every LoRA format reads as the same weight change per layer, and survives both of our writers."""

import pytest
import torch
from diffusers import HunyuanVideoPipeline, HunyuanVideoTransformer3DModel, WanPipeline
from hypothesis import given
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

from reeltune.common.errors import UserError
from reeltune.common.models.hunyuan import key_map as hunyuan_keys
from reeltune.common.models.wan import key_map as wan_keys
from reeltune.common.weights import export, lora_files
from reeltune.common.weights.lora_files import Factors, Lora
from tests import tiny, tiny_hunyuan
from tests.models.foreign_files import HUNYUAN_LAYERS, ORIGINAL_STYLES, WAN_LAYERS, assert_changes, original_lora, stamp

WAN, HUNYUAN = wan_keys.KEY_MAP, hunyuan_keys.KEY_MAP
WAN_SHAPES = lora_files.shapes_of(tiny.wan_transformer("i2v"))
HUNYUAN_SHAPES = lora_files.shapes_of(tiny_hunyuan.transformer())
FAMILIES = {"wan": (WAN, WAN_SHAPES, WAN_LAYERS), "hunyuan": (HUNYUAN, HUNYUAN_SHAPES, HUNYUAN_LAYERS)}


def random_lora(shapes, ranks):
    sizes = {layer: shapes[f"{layer}.weight"] for layer in ranks}
    return Lora({n: Factors(torch.randn(r, sizes[n][1]), torch.randn(sizes[n][0], r)) for n, r in ranks.items()})


def changes_of(lora):
    return {layer: up @ down for layer, (down, up) in lora.layers.items()}


@pytest.mark.parametrize("suffix", [".safetensors", pytest.param(".pt", marks=pytest.mark.exhaustive)])
@pytest.mark.parametrize("style", ORIGINAL_STYLES)
@pytest.mark.parametrize("family", FAMILIES)
def test_original_names_round_trip(tmp_path, family, style, suffix):
    key_map, shapes, layers = FAMILIES[family]
    changes = original_lora(tmp_path / f"in{suffix}", style, layers, shapes)
    lora = lora_files.read(tmp_path / f"in{suffix}", shapes, key_map)
    assert_changes(lora, changes)
    export.write_diffusers(tmp_path / "d", lora)
    export.write_comfyui(tmp_path / "c", lora_files.read(tmp_path / "d", shapes, key_map), shapes, key_map)
    assert_changes(lora_files.read(tmp_path / "c", shapes, key_map), changes)
    written = {key: len(tensor) for key, tensor in load_file(tmp_path / "c").items() if "lora_A" in key}
    assert written == {f"diffusion_model.{layer}.lora_A.weight": 3 for layer in layers}


@pytest.mark.parametrize("rslora", [False, True])
@pytest.mark.parametrize("writer", ["peft", "diffusers"])
def test_alpha_from_pefts_config(tmp_path, writer, rslora):
    patterns = {"rank_pattern": {"to_v": 2}, "alpha_pattern": {r"blocks.1.attn\d.to_q": 1}}
    config = LoraConfig(r=4, lora_alpha=10, target_modules=["to_q", "to_v"], use_rslora=rslora, **patterns)
    config.init_lora_weights = False
    model = get_peft_model(tiny.wan_transformer("i2v"), config)
    if writer == "peft":
        model.save_pretrained(tmp_path)
    else:
        state = get_peft_model_state_dict(model.base_model.model)
        WanPipeline.save_lora_weights(tmp_path, state, transformer_lora_adapter_metadata=config.to_dict())
    adapted = {name: layer for name, layer in model.base_model.model.named_modules() if hasattr(layer, "lora_A")}
    changes = {name: layer.get_delta_weight("default") for name, layer in adapted.items()}
    assert_changes(lora_files.read(tmp_path, WAN_SHAPES, WAN), changes)


LINEARS = sorted(name.removesuffix(".weight") for name, shape in HUNYUAN_SHAPES.items() if len(shape) == 2)


@given(st.dictionaries(st.sampled_from(LINEARS), st.integers(1, 5), min_size=1))
def test_any_layers_and_ranks_survive_fusing(tmp_path_factory, ranks):
    lora, path = random_lora(HUNYUAN_SHAPES, ranks), tmp_path_factory.mktemp("fused") / "c"
    export.write_comfyui(path, lora, HUNYUAN_SHAPES, HUNYUAN)
    back = lora_files.read(path, HUNYUAN_SHAPES, HUNYUAN)
    assert_changes(back, changes_of(lora))
    assert {layer: len(down) for layer, (down, _) in back.layers.items()} == ranks


def test_stock_diffusers_reads_the_fused_file_alike_at_full_width(tmp_path):
    with torch.device("meta"):
        shapes = lora_files.shapes_of(HunyuanVideoTransformer3DModel(num_layers=1, num_single_layers=1))
    layers = [name.removesuffix(".weight") for name in shapes if name.endswith(("to_q.weight", "to_v.weight"))]
    layers = [layer for layer in layers if "refiner" not in layer]  # there, stock wrongly splits the down matrix too
    lora = random_lora(shapes, dict.fromkeys(layers, 2))
    export.write_comfyui(tmp_path / "c.safetensors", lora, shapes, HUNYUAN)
    stock = HunyuanVideoPipeline.lora_state_dict(tmp_path, weight_name="c.safetensors")
    probe = torch.randn(3072)
    for layer in layers:
        down, up = (stock[f"transformer.{layer}.lora_{matrix}.weight"] for matrix in "AB")
        expected = lora.layers[layer].up @ (lora.layers[layer].down @ probe)
        torch.testing.assert_close(up @ (down @ probe), expected, atol=1e-3, rtol=1e-4)
    assert not stock["transformer.single_transformer_blocks.0.proj_mlp.lora_B.weight"].any()


def test_deltas_and_convolutions_round_trip(tmp_path):
    down, up = torch.randn(2, 12, 1, 2, 2), torch.randn(32, 2, 1, 1, 1)
    deltas = {
        "blocks.0.norm2.weight": torch.randn(32),
        "blocks.0.attn1.to_q.bias": torch.randn(32),
        "blocks.0.scale_shift_table": torch.randn(1, 6, 32),
        "patch_embedding.weight": torch.einsum("or,rcthw->octhw", up.flatten(1), down),
    }
    keys = ["blocks.0.norm3.diff", "blocks.0.self_attn.q.diff_b", "blocks.0.modulation.diff"]
    tensors = dict(zip(keys, deltas.values(), strict=False))
    tensors |= {"patch_embedding.lora_down.weight": down, "patch_embedding.lora_up.weight": up}
    save_file({f"diffusion_model.{key}": tensor for key, tensor in tensors.items()}, tmp_path / "in")
    export.write_comfyui(tmp_path / "out", lora_files.read(tmp_path / "in", WAN_SHAPES, WAN), WAN_SHAPES, WAN)
    for name in ("in", "out"):
        torch.testing.assert_close(lora_files.read(tmp_path / name, WAN_SHAPES, WAN).deltas, deltas)


def test_lightx2v_modulation_deltas(tmp_path):
    block, head = torch.randn(1, 6, 32), torch.randn(1, 2, 32)
    save_file({"diffusion_model.blocks.1.diff_m": block, "diffusion_model.head.diff_m": head}, tmp_path / "in")
    deltas = lora_files.read(tmp_path / "in", WAN_SHAPES, WAN).deltas
    torch.testing.assert_close(deltas, {"blocks.1.scale_shift_table": block, "scale_shift_table": head})


Q = "transformer.blocks.0.attn1.to_q"
BAD = {
    "1 of 3 keys": {"lora_te_layers_0_q_proj.lora_up.weight": torch.ones(4, 2)},
    r"blocks\.7": {"transformer.blocks.7.attn1.to_q.lora_A.weight": torch.ones(2, 32)},
    "DoRA": {f"{Q}.lora_magnitude_vector": torch.ones(32)},
    r"\[32, 64\] in the file": {f"{Q}.lora_A.weight": torch.ones(2, 64)},
    "up matrix": {f"{Q}.lora_B.weight": torch.ones(32, 3)},
    "lacks one": {"transformer.blocks.1.attn1.to_q.lora_A.weight": torch.ones(2, 32)},
    "NaN": {f"{Q}.lora_B.weight": torch.full((32, 2), torch.nan)},
    "several adapters": {"transformer_2.blocks.0.attn1.to_q.lora_A.weight": torch.ones(2, 32)},
    "Upgrade": {},
}


@pytest.mark.parametrize("message", BAD)
def test_a_file_that_does_not_fit_is_refused(tmp_path, message):
    good = {f"{Q}.lora_A.weight": torch.ones(2, 32), f"{Q}.lora_B.weight": torch.ones(32, 2)}
    save_file(good | BAD[message], tmp_path / "in.safetensors", stamp(1 if BAD[message] else 2))
    with pytest.raises(UserError, match=message):
        lora_files.read(tmp_path / "in.safetensors", WAN_SHAPES, WAN)
