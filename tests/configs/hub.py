"""The released models by their Hub ids, and a Hub cache in which folders of our own stand for them."""

from huggingface_hub import constants

WAN_1_3B = "Wan-AI/Wan2.1-T2V-1.3B-Diffusers"
WAN_14B = "Wan-AI/Wan2.1-T2V-14B-Diffusers"
I2V_480P = "Wan-AI/Wan2.1-I2V-14B-480P-Diffusers"
I2V_720P = "Wan-AI/Wan2.1-I2V-14B-720P-Diffusers"
TI2V_5B = "Wan-AI/Wan2.2-TI2V-5B-Diffusers"
T2V_A14B = "Wan-AI/Wan2.2-T2V-A14B-Diffusers"
I2V_A14B = "Wan-AI/Wan2.2-I2V-A14B-Diffusers"
HUNYUAN = "hunyuanvideo-community/HunyuanVideo"
LTX2 = {"Lightricks/LTX-2": "2", "diffusers/LTX-2.3-Diffusers": "2.3", "Lightricks/LTX-2.5-Diffusers": "2.5"}
FUN_CONTROL = "alibaba-pai/Wan2.2-Fun-A14B-Control"
"""Not a diffusers pipeline: it is downloaded to a folder."""

VARIANTS = {
    **dict.fromkeys((WAN_1_3B, WAN_14B), "t2v"),
    **dict.fromkeys((I2V_480P, I2V_720P), "i2v"),
    **{TI2V_5B: "ti2v", T2V_A14B: "moe", I2V_A14B: "moe-i2v", HUNYUAN: "hunyuan"},
    **dict.fromkeys(LTX2, "ltx2"),
}
"""Each pipeline's kind, as tests/tiny.py names it."""

_COMMIT = "0" * 40


def snapshot(cache, hub_id):
    """The folder that the Hub's client returns for `hub_id`, once it is filled."""
    repository = cache / f"models--{hub_id.replace('/', '--')}"
    (repository / "refs").mkdir(parents=True, exist_ok=True)
    (repository / "refs" / "main").write_text(_COMMIT)
    return repository / "snapshots" / _COMMIT


def use(cache, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setenv("HF_HUB_CACHE", str(cache))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
