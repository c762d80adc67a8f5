"""The data path under a real recipe and a real, tiny encoder."""

import json

import pytest
import torch
from diffusers import AutoencoderKLWan

from recipes import wan_lora
from tests.data.layouts import CAPTIONS, LAYOUTS, parquet, pixels, sidecars


def losses(model, source, folder):
    size = {"frames": 9, "height": 32, "width": 32}
    flags = {"steps": 3, "lr": 1e-2, "rank": 2, "sample_every": 0, "eval_every": 0, "cache": folder / "cache"}
    wan_lora.main(wan_lora.Config(model=str(model), data=(str(source),), output=folder / "run", **size, **flags))
    return [json.loads(line)["loss"] for line in (folder / "run/metrics.jsonl").read_text().splitlines()]


@pytest.fixture(scope="module")
def expected(tiny_wan, tmp_path_factory):
    folder = tmp_path_factory.mktemp("sidecars")
    sidecars(folder / "data")
    found = losses(tiny_wan, folder / "data", folder)
    assert len(set(found)) == 3
    return found


USUAL = ("webdataset",)
RARER = [
    pytest.param(name, marks=pytest.mark.exhaustive) for name in LAYOUTS if name not in USUAL and "latent" not in name
]


@pytest.mark.parametrize("layout", [*USUAL, *RARER])
def test_every_layout_gives_the_same_losses(tiny_wan, tmp_path, expected, layout):
    source = LAYOUTS[layout](tmp_path / "data") or tmp_path / "data"
    assert losses(tiny_wan, source, tmp_path) == expected


def test_fastvideos_raw_latents_give_the_losses_of_their_clips(tiny_wan, tmp_path, expected):
    vae, rows = AutoencoderKLWan.from_pretrained(tiny_wan / "vae"), []
    for name, caption in CAPTIONS.items():
        with torch.no_grad():
            mean = vae.encode(torch.tensor(pixels(name)).permute(3, 0, 1, 2)[None] / 127.5 - 1).latent_dist.mean[0]
        rows.append({"caption": caption, "vae_latent_bytes": mean.numpy().tobytes(), "vae_latent_shape": [*mean.shape]})
    parquet(tmp_path / "data/chunk_0.parquet", rows)
    assert losses(tiny_wan, tmp_path / "data", tmp_path) == pytest.approx(expected, rel=1e-5)
