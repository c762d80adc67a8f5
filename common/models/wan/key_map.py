"""Wan's key map between original and diffusers layer names, and its config as inferred from a checkpoint's shapes."""

from typing import Any

from reeltune.common.errors import UserError
from reeltune.common.weights.weight_files import KeyMap, Shapes

_IMAGE = {
    "blocks.#.cross_attn.k_img": "blocks.#.attn2.add_k_proj",
    "blocks.#.cross_attn.v_img": "blocks.#.attn2.add_v_proj",
    "blocks.#.cross_attn.norm_k_img": "blocks.#.attn2.norm_added_k",
    "img_emb.proj.0": "condition_embedder.image_embedder.norm1",
    "img_emb.proj.1 | condition_embedder.image_embedder.ff.fc_in": "condition_embedder.image_embedder.ff.net.0.proj",
    "img_emb.proj.3 | condition_embedder.image_embedder.ff.fc_out": "condition_embedder.image_embedder.ff.net.2",
    "img_emb.proj.4": "condition_embedder.image_embedder.norm2",
    "img_emb.emb_pos": "condition_embedder.image_embedder.pos_embed",
}
"""The layers for CLIP's tokens, which only Wan 2.1's image-to-video models have."""
_TEXT, _TIME = "condition_embedder.text_embedder", "condition_embedder.time_embedder"

# Second spellings are FastVideo's. patch_embedding, Fun-Control's ref_conv and FastWan's blocks.#.to_gate_compress are
# named alike everywhere.
KEY_MAP = KeyMap(
    {
        **{f"blocks.#.self_attn.{x} | blocks.#.to_{x}": f"blocks.#.attn1.to_{x}" for x in "qkv"},
        **{f"blocks.#.self_attn.norm_{x} | blocks.#.norm_{x}": f"blocks.#.attn1.norm_{x}" for x in "qk"},
        "blocks.#.self_attn.o | blocks.#.to_out": "blocks.#.attn1.to_out.0",
        **{f"blocks.#.cross_attn.{x}": f"blocks.#.attn2.to_{x}" for x in "qkv"},
        **{f"blocks.#.cross_attn.norm_{x}": f"blocks.#.attn2.norm_{x}" for x in "qk"},
        "blocks.#.cross_attn.o | blocks.#.attn2.to_out": "blocks.#.attn2.to_out.0",
        "blocks.#.ffn.0 | blocks.#.ffn.fc_in": "blocks.#.ffn.net.0.proj",
        "blocks.#.ffn.2 | blocks.#.ffn.fc_out": "blocks.#.ffn.net.2",
        "blocks.#.norm3": "blocks.#.norm2",
        "blocks.#.modulation": "blocks.#.scale_shift_table",
        f"text_embedding.0 | {_TEXT}.fc_in": f"{_TEXT}.linear_1",
        f"text_embedding.2 | {_TEXT}.fc_out": f"{_TEXT}.linear_2",
        f"time_embedding.0 | {_TIME}.mlp.fc_in": f"{_TIME}.linear_1",
        f"time_embedding.2 | {_TIME}.mlp.fc_out": f"{_TIME}.linear_2",
        "time_projection.1 | condition_embedder.time_modulation.linear": "condition_embedder.time_proj",
        "head.head": "proj_out",
        "head.modulation": "scale_shift_table",
        **_IMAGE,
    },
    unused=["blocks.#.attn2.norm_added_q"],
    task_specific=["patch_embedding", *_IMAGE.values()],
)


def infer_config(shapes: Shapes, head_dim: int = 128, flag: str = "--model") -> dict[str, Any]:
    """The diffusers config of the transformer with these parameters.

    No shape tells the size of a head. It is 128 in every released model; for others, pass the base model's.
    """
    try:
        width, in_channels, *patch = shapes["patch_embedding.weight"]
        image = shapes.get("condition_embedder.image_embedder.norm1.weight")
        positions = shapes.get("condition_embedder.image_embedder.pos_embed")
        config = {
            "patch_size": patch,
            "num_attention_heads": width // head_dim,
            "attention_head_dim": head_dim,
            "in_channels": in_channels,
            "out_channels": shapes["proj_out.weight"][0] // (patch[0] * patch[1] * patch[2]),
            "text_dim": shapes["condition_embedder.text_embedder.linear_1.weight"][1],
            "freq_dim": shapes["condition_embedder.time_embedder.linear_1.weight"][1],
            "ffn_dim": shapes["blocks.0.ffn.net.0.proj.weight"][0],
            "num_layers": len({name.split(".")[1] for name in shapes if name.startswith("blocks.")}),
            "cross_attn_norm": "blocks.0.norm2.weight" in shapes,
            "qk_norm": "rms_norm_across_heads",
            "eps": 1e-6,
            "image_dim": image[0] if image else None,
            "added_kv_proj_dim": width if "blocks.0.attn2.add_k_proj.weight" in shapes else None,
            "rope_max_seq_len": 1024,
            "pos_embed_seq_len": positions[1] if positions else None,
        }
    except KeyError as missing:
        raise UserError(
            f"{flag} is not a whole Wan transformer: it has no {missing}. A LoRA goes in --init-lora or --lora, "
            "and HunyuanVideo has its own recipe."
        ) from None
    if width % head_dim:
        raise UserError(f"{flag} is {width} wide, which heads of {head_dim} do not divide. Pass its own --base-model.")
    return config
