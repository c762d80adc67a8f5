"""LoRAs as lightx2v, FastVideo and OneTrainer write them, and LoRAs that say which expert they are for."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

from recipes import convert_lora
from reeltune.common.errors import UserError
from reeltune.common.models import lora, wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.weights import lora_files
from tests import tiny
from tests.models.foreign_files import assert_changes
from tests.models.test_lora_files import HUNYUAN, HUNYUAN_SHAPES, WAN, WAN_SHAPES


def factors(layers, shapes, endings=("lora_down.weight", "lora_up.weight"), rank=2):
    """Tensors for `layers`, which maps the start of a key to a diffusers layer, and each layer's product."""
    tensors, products = {}, {}
    for key, layer in layers.items():
        rows, columns = shapes[f"{layer}.weight"]
        down, up = torch.randn(rank, columns), torch.randn(rows, rank)
        tensors |= {f"{key}.{endings[0]}": down, f"{key}.{endings[1]}": up}
        products[layer] = up @ down
    return tensors, products


def saved(path, tensors, metadata=None):
    path.parent.mkdir(exist_ok=True)
    save_file(tensors, path, metadata)
    return path


@pytest.mark.parametrize("variant", ["moe-i2v", "moe"])
def test_lightx2vs_image_to_video_file_on_wan_22(tmp_path, capsys, variant):
    fitting, changes = factors({"diffusion_model.blocks.0.self_attn.q": "blocks.0.attn1.to_q"}, WAN_SHAPES)
    image = {f"diffusion_model.blocks.{n}.cross_attn.k_img": f"blocks.{n}.attn2.add_k_proj" for n in (0, 1)}
    image["diffusion_model.img_emb.proj.1"] = "condition_embedder.image_embedder.ff.net.0.proj"
    deltas = {
        "diffusion_model.blocks.1.cross_attn.norm_k_img.diff": torch.ones(32),
        "diffusion_model.img_emb.proj.0.diff_b": torch.ones(8),
        "diffusion_model.patch_embedding.diff": torch.ones(WAN_SHAPES["patch_embedding.weight"]),
    }
    image_keys, shapes = factors(image, WAN_SHAPES)[0], lora_files.shapes_of(tiny.wan_transformer(variant))
    found = lora_files.read(saved(tmp_path / "in", fitting | image_keys | deltas), shapes, WAN)
    assert_changes(found, changes)
    assert list(found.deltas) == ["patch_embedding.weight"] * (variant == "moe-i2v")
    left_out = "blocks.N.cross_attn.k_img, blocks.N.cross_attn.norm_k_img, img_emb.proj.0, img_emb.proj.1"
    assert f"left out: {left_out}{', patch_embedding' * (variant == 'moe')}." in capsys.readouterr().err
    with pytest.raises(UserError, match="6 of 6 keys"):
        lora_files.read(saved(tmp_path / "nothing fits", image_keys), shapes, WAN)


FASTVIDEO = {
    "blocks.0.to_q": "blocks.0.attn1.to_q",
    "blocks.0.to_out": "blocks.0.attn1.to_out.0",
    "blocks.0.attn2.to_k": "blocks.0.attn2.to_k",
    "blocks.1.attn2.to_out": "blocks.1.attn2.to_out.0",
    "blocks.1.ffn.fc_in": "blocks.1.ffn.net.0.proj",
    "blocks.1.ffn.fc_out": "blocks.1.ffn.net.2",
    "condition_embedder.text_embedder.fc_out": "condition_embedder.text_embedder.linear_2",
    "condition_embedder.time_embedder.mlp.fc_in": "condition_embedder.time_embedder.linear_1",
    "condition_embedder.time_modulation.linear": "condition_embedder.time_proj",
    "proj_out": "proj_out",
}


@pytest.mark.parametrize(
    "layers", [FASTVIDEO, {layer: layer for layer in FASTVIDEO.values()}], ids=["own", "diffusers"]
)
def test_fastvideos_extracted_file(tmp_path, layers):
    tensors, products = factors(layers, WAN_SHAPES, ("lora_A.weight", "lora_B.weight"))
    for key in layers:
        tensors |= {f"{key}.lora_alpha": torch.tensor([5.0]), f"{key}.lora_rank": torch.tensor([2], dtype=torch.int32)}
    found = lora_files.read(saved(tmp_path / "in", tensors), WAN_SHAPES, WAN)
    assert_changes(found, {layer: 2.5 * product for layer, product in products.items()})
    with pytest.raises(UserError, match="lora_rank"):
        lora_files.read(saved(tmp_path / "in", tensors | {"proj_out.lora_rank": torch.tensor([3])}), WAN_SHAPES, WAN)


ONETRAINER = {
    "transformer.double_blocks.0.img_attn_qkv.0": "transformer_blocks.0.attn.to_q",
    "transformer.double_blocks.0.txt_attn_qkv.2": "transformer_blocks.0.attn.add_v_proj",
    "transformer.double_blocks.0.img_mlp.fc0": "transformer_blocks.0.ff.net.0.proj",
    "transformer.single_blocks.1.linear1.3": "single_transformer_blocks.1.proj_mlp",
    "transformer.txt_in.individual_token_refiner.blocks.0.self_attn_qkv.1": (
        "context_embedder.token_refiner.refiner_blocks.0.attn.to_k"
    ),
}


@pytest.mark.parametrize("form", ["usual", "omi"])
def test_onetrainers_hunyuan_files(tmp_path, capsys, form):
    usual = {f"lora_transformer_{layer.replace('.', '_')}": layer for layer in ONETRAINER.values()}
    layers, text = (usual, "lora_te2_") if form == "usual" else (ONETRAINER, "clip_l.")
    tensors, products = factors(layers, HUNYUAN_SHAPES)
    tensors |= {f"{key}.alpha": torch.tensor(1.0) for key in layers} | {f"{text}q.lora_up.weight": torch.ones(8, 2)}
    found = lora_files.read(saved(tmp_path / "in", tensors), HUNYUAN_SHAPES, HUNYUAN)
    assert_changes(found, {layer: product / 2 for layer, product in products.items()})
    assert f"left out: {text}*" in capsys.readouterr().err


Q, PEFT = "blocks.0.attn1.to_q", ("lora_A.weight", "lora_B.weight")


def expert(wan_folders, which):
    return wan.build(wan.read_spec(str(wan_folders("moe"))), ModelConfig(full=True), wan.EXPERTS[which].component)


def test_keys_that_name_the_low_noise_expert_go_to_it_alone(wan_folders, tmp_path):
    tensors, changes = factors({f"transformer_2.{Q}": Q}, WAN_SHAPES, PEFT)
    file, folder = saved(tmp_path / "in.safetensors", tensors), wan_folders("moe")
    assert [e.own_lora(file) for e in wan.EXPERTS.values()] == [None, file]
    with pytest.raises(UserError, match="names transformer_2"):
        convert_lora.main(convert_lora.Config(file, tmp_path / "merged", "merged", str(folder), expert="high"))
    with pytest.raises(UserError, match="names transformer_2"):
        wan.build(wan.read_spec(str(folder)), ModelConfig(init_lora=file))
    convert_lora.main(convert_lora.Config(file, tmp_path / "merged", "merged", str(folder)))
    for component, change in (("transformer", 0), ("transformer_2", changes[Q])):
        name = f"{component}/diffusion_pytorch_model.safetensors"
        before, after = (load_file(path / name)[f"{Q}.weight"] for path in (folder, tmp_path / "merged"))
        torch.testing.assert_close(after, before + change)


def test_one_file_with_both_experts(wan_folders, tmp_path):
    high, low = (factors({f"{prefix}.{Q}": Q}, WAN_SHAPES, PEFT) for prefix in ("transformer", "transformer_2"))
    header = {"lora_adapter_metadata": json.dumps({"transformer.lora_alpha": 4, "transformer_2.lora_alpha": 6})}
    file = saved(tmp_path / "in.safetensors", high[0] | low[0], header)
    assert_changes(lora.read(expert(wan_folders, "high"), file), {Q: 2 * high[1][Q]})
    assert_changes(lora.read(expert(wan_folders, "low"), file), {Q: 3 * low[1][Q]})
    with pytest.raises(UserError, match="--expert"):
        convert_lora.main(convert_lora.Config(file, tmp_path / "out.safetensors", model=str(wan_folders("moe"))))


@pytest.mark.parametrize("name", ["style_low_noise.safetensors", "low_noise/style.safetensors", "converted"])
def test_a_name_or_header_that_speaks_of_the_other_expert_is_warned_of(wan_folders, tmp_path, capsys, name):
    prefix = "transformer_2" if name == "converted" else "transformer"
    file = saved(tmp_path / name, factors({f"{prefix}.{Q}": Q}, WAN_SHAPES, PEFT)[0])
    if name == "converted":
        source, file = file, tmp_path / "style.safetensors"
        convert_lora.main(convert_lora.Config(source, file, "comfyui", str(wan_folders("moe"))))
    lora.read(expert(wan_folders, "low"), file)
    assert "warning" not in capsys.readouterr().err
    lora.read(expert(wan_folders, "high"), file)
    assert "is for the low_noise expert, and is used on the high_noise one" in capsys.readouterr().err
