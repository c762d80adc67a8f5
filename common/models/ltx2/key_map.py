"""LTX-2's original layer names, which ComfyUI uses. The linear layers of the blocks have the same names in both."""

from reeltune.common.weights.weight_files import KeyMap

_TIME_EMBEDDERS = {
    "adaln_single": "time_embed",
    "audio_adaln_single": "audio_time_embed",
    "prompt_adaln_single": "prompt_adaln",
    "audio_prompt_adaln_single": "audio_prompt_adaln",
    "av_ca_video_scale_shift_adaln_single": "av_cross_attn_video_scale_shift",
    "av_ca_audio_scale_shift_adaln_single": "av_cross_attn_audio_scale_shift",
    "av_ca_a2v_gate_adaln_single": "av_cross_attn_video_a2v_gate",
    "av_ca_v2a_gate_adaln_single": "av_cross_attn_audio_v2a_gate",
}
_ATTENTIONS = ("attn1", "attn2", "audio_attn1", "audio_attn2", "audio_to_video_attn", "video_to_audio_attn")
_BLOCK = "transformer_blocks.#"

KEY_MAP = KeyMap(
    {"patchify_proj": "proj_in", "audio_patchify_proj": "audio_proj_in"}
    | {
        f"{original}.{layer}": f"{ours}.{layer}"
        for original, ours in _TIME_EMBEDDERS.items()
        for layer in ("emb.timestep_embedder.linear_1", "emb.timestep_embedder.linear_2", "linear")
    }
    | {f"{_BLOCK}.{name}.{x}_norm": f"{_BLOCK}.{name}.norm_{x}" for name in _ATTENTIONS for x in "qk"}
    | {
        f"{_BLOCK}.scale_shift_table_a2v_ca_{stream}": f"{_BLOCK}.{stream}_a2v_cross_attn_scale_shift_table"
        for stream in ("video", "audio")
    }
)
