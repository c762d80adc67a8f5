"""HunyuanVideo's key map between original and diffusers layer names, and its config as inferred from shapes."""

from collections.abc import Mapping
from typing import Any

from reeltune.common.errors import UserError
from reeltune.common.weights.weight_files import KeyMap, Shapes

# Where ComfyUI renames a layer inside its model, both spellings are listed. The first is one that its LoRA
# loader matches: Tencent's for the blocks, its own for the embedders. `fc0` is OneTrainer's.


def _stream(name: str, norm: str, ff: str, qkv: str, out: str, qk_norm: str) -> dict[str, str]:
    """The entries for the video (`img`) or text (`txt`) half of a dual-stream block."""
    return {
        f"{name}_mod.linear | {name}_mod.lin": f"{norm}.linear",
        f"{name}_attn_qkv | {name}_attn.qkv": " + ".join(f"attn.{qkv.format(part)}" for part in "qkv"),
        f"{name}_attn_q_norm | {name}_attn.norm.query_norm": f"attn.{qk_norm}_q",
        f"{name}_attn_k_norm | {name}_attn.norm.key_norm": f"attn.{qk_norm}_k",
        f"{name}_attn_proj | {name}_attn.proj": f"attn.{out}",
        f"{name}_mlp.fc1 | {name}_mlp.0 | {name}_mlp.fc0": f"{ff}.net.0.proj",
        f"{name}_mlp.fc2 | {name}_mlp.2": f"{ff}.net.2",
    }


def _prefixed(original: str, diffusers: str, table: Mapping[str, str]) -> dict[str, str]:
    """`table` with its parent module's name in front of every name, on both sides."""
    return {
        f"{original}.{old}".replace(" | ", f" | {original}."): f"{diffusers}.{new}".replace(" + ", f" + {diffusers}.")
        for old, new in table.items()
    }


_DUAL = {
    **_stream("img", "norm1", "ff", "to_{}", "to_out.0", "norm"),
    **_stream("txt", "norm1_context", "ff_context", "add_{}_proj", "to_add_out", "norm_added"),
}
_SINGLE = {
    "modulation.linear | modulation.lin": "norm.linear",
    "linear1": "attn.to_q + attn.to_k + attn.to_v + proj_mlp",
    "q_norm | norm.query_norm": "attn.norm_q",
    "k_norm | norm.key_norm": "attn.norm_k",
    "linear2": "proj_out",
}
_REFINER = {
    "adaLN_modulation.1": "norm_out.linear",
    "norm1": "norm1",
    "self_attn_qkv | self_attn.qkv": "attn.to_q + attn.to_k + attn.to_v",
    "self_attn_proj | self_attn.proj": "attn.to_out.0",
    "norm2": "norm2",
    "mlp.fc1 | mlp.0 | mlp.fc0": "ff.net.0.proj",
    "mlp.fc2 | mlp.2": "ff.net.2",
}
_EMBEDDER = {"in_layer | mlp.0 | linear_1": "linear_1", "out_layer | mlp.2 | linear_2": "linear_2"}

KEY_MAP = KeyMap(
    {
        **_prefixed("double_blocks.#", "transformer_blocks.#", _DUAL),
        **_prefixed("single_blocks.#", "single_transformer_blocks.#", _SINGLE),
        **_prefixed(
            "txt_in.individual_token_refiner.blocks.#", "context_embedder.token_refiner.refiner_blocks.#", _REFINER
        ),
        **_prefixed("txt_in.t_embedder", "context_embedder.time_text_embed.timestep_embedder", _EMBEDDER),
        **_prefixed("txt_in.c_embedder", "context_embedder.time_text_embed.text_embedder", _EMBEDDER),
        **_prefixed("time_in", "time_text_embed.timestep_embedder", _EMBEDDER),
        **_prefixed("guidance_in", "time_text_embed.guidance_embedder", _EMBEDDER),
        **_prefixed("vector_in", "time_text_embed.text_embedder", _EMBEDDER),
        "txt_in.input_embedder": "context_embedder.proj_in",
        "img_in.proj": "x_embedder.proj",
        "final_layer.adaLN_modulation.1": "norm_out.linear",
        "final_layer.linear": "proj_out",
    },
    swapped=["norm_out.linear"],  # (shift, scale) there, (scale, shift) in diffusers
)


def infer_config(shapes: Shapes, base: Mapping[str, Any]) -> dict[str, Any]:
    """The diffusers config of the transformer with these parameters. No shape tells its RoPE: that is `base`'s."""

    def count(blocks: str) -> int:
        return len({name.removeprefix(blocks).split(".")[0] for name in shapes if name.startswith(blocks)})

    try:
        width, in_channels, patch_t, patch, _ = shapes["x_embedder.proj.weight"]
        (head_dim,) = shapes["transformer_blocks.0.attn.norm_q.weight"]
        config = {
            **base,
            "in_channels": in_channels,
            "out_channels": shapes["proj_out.weight"][0] // (patch_t * patch * patch),
            "num_attention_heads": width // head_dim,
            "attention_head_dim": head_dim,
            "num_layers": count("transformer_blocks."),
            "num_single_layers": count("single_transformer_blocks."),
            "num_refiner_layers": count("context_embedder.token_refiner.refiner_blocks."),
            "mlp_ratio": shapes["transformer_blocks.0.ff.net.0.proj.weight"][0] / width,
            "patch_size": patch,
            "patch_size_t": patch_t,
            "guidance_embeds": "time_text_embed.guidance_embedder.linear_1.weight" in shapes,
            "text_embed_dim": shapes["context_embedder.proj_in.weight"][1],
            "pooled_projection_dim": shapes["time_text_embed.text_embedder.linear_1.weight"][1],
        }
    except KeyError as missing:
        raise UserError(
            f"--model is not a whole HunyuanVideo transformer: it has no {missing}. A LoRA goes in --init-lora or "
            "--lora, and Wan has its own recipes."
        ) from None
    if sum(config["rope_axes_dim"]) != head_dim:
        raise UserError(f"--model has heads of {head_dim}, unlike --base-model. Pass the pipeline that it belongs to.")
    return config
