"""A mask reaches the batch at latent size, cut and cropped as its clip is."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from reeltune.common import data
from reeltune.common.distributed.world import World
from tests.data.helpers import CPU, Encoder, clip, grey, report, write


def prepare(root, encoder=None, **flags):
    cfg = data.LossConfig(data=(str(root / "data"),), cache=root / "cache", output=root / "run", **flags)
    return data.prepare(cfg, encoder or Encoder(), World.single(CPU))


def epoch(clips):
    return [batch for step in range(1, clips.steps_for(1) + 1) for batch in clips.at(step)]


class Pooling(Encoder):
    """Each latent is the mean of the pixels that it stands for."""

    def encode(self, media):
        frames = media["video"].double().unflatten(1, (-1, 8)).unflatten(3, (-1, 8)).mean((2, 4))
        groups = [frames[:1], *frames[1:].split(4)]
        return {"latents": torch.stack([group.mean(0) for group in groups]).permute(3, 0, 1, 2).float()}


@settings(max_examples=8)
@given(st.sampled_from([(32, 32), (40, 72), (90, 36)]), st.sampled_from([12, 16, 30]), st.sampled_from([None, 25]))
def test_a_clip_that_is_its_own_mask_has_its_latents_as_weights(tmp_path_factory, shape, fps, mask_fps):
    root = tmp_path_factory.mktemp("masks")
    frames = np.random.default_rng(0).integers(0, 256, (fps + 8, *shape, 1), np.uint8).repeat(3, -1)
    write(root / "data/a.mp4", frames, fps)
    write(root / "data/a.mask.mp4", frames, mask_fps or fps)  # a frame for each frame, whatever its own rate
    batches = epoch(prepare(root, Pooling(), trigger="x", buckets=True))
    assert len(batches) >= 2
    for batch in batches:
        torch.testing.assert_close(batch.loss_mask * 255, batch.latents[:, :1])


@pytest.mark.parametrize("mode", ["L", "1", "RGBA"])
def test_a_still_mask_serves_every_frame_and_a_clip_without_one_gets_ones(tmp_path, mode):
    clip(tmp_path / "data", "a.mp4", "a", 50, width=64)
    clip(tmp_path / "data", "b.mp4", "b", 100)
    unmasked = prepare(tmp_path, batch_size=2)
    assert next(unmasked.at(1)).loss_mask is None

    left = Image.fromarray(np.broadcast_to(np.arange(128) < 56, (64, 128))).convert("L")  # at twice the clip's size
    image = Image.merge("RGBA", [Image.new("L", left.size, 255)] * 3 + [left]) if mode == "RGBA" else left.convert(mode)
    image.save(tmp_path / "data/a.mask.png")
    clips = prepare(tmp_path, encoder := Encoder(), batch_size=2)
    assert (encoder.loads, clips.fingerprint == unmasked.fingerprint) == ([], False)
    [batch] = clips.at(1)
    masks = {name[-5:]: mask for name, mask in zip(batch.names, batch.loss_mask, strict=True)}
    torch.testing.assert_close(masks["a.mp4"], torch.tensor([1, 0.5, 0, 0]).expand(1, 3, 4, 4), atol=0.01, rtol=0)
    assert torch.equal(masks["b.mp4"], torch.ones(1, 3, 4, 4))
    assert clips.largest().loss_mask is not None
    assert next(prepare(tmp_path, masks=False, batch_size=2).at(1)).loss_mask is None


def test_precomputed_latents_take_a_mask(tmp_path):
    (tmp_path / "data").mkdir()
    np.save(tmp_path / "data/a.npy", np.ones((3, 2, 4, 8), np.float32))
    (tmp_path / "data/a.txt").write_text("a")
    Image.new("L", (64, 32), 51).save(tmp_path / "data/a.mask.png")
    [batch] = prepare(tmp_path, trigger="x").at(1)
    torch.testing.assert_close(batch.loss_mask, torch.full((1, 1, 2, 4, 8), 0.2))


def test_a_mask_that_does_not_fit_rejects_its_clip_with_the_cause(tmp_path):
    for number, name in enumerate(["good", "shape", "black", "short", "torn"]):
        clip(tmp_path / "data", f"{name}.mp4", name, 40 + number)
    Image.new("L", (64, 32), 255).save(tmp_path / "data/shape.mask.png")
    Image.new("L", (32, 32), 0).save(tmp_path / "data/black.mask.png")
    write(tmp_path / "data/short.mask.mp4", grey(200, 4))
    (tmp_path / "data/torn.mask.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    assert len(prepare(tmp_path)) == 1
    for name, cause in [
        ("shape", "is 64x32"),
        ("black", "is all black"),
        ("short", "has 4 frames"),
        ("torn", "damaged"),
    ]:
        entry = report(tmp_path)[f"{name}.mp4"]
        assert (entry["status"], "its mask" in entry["reason"], cause in entry["reason"]) == ("rejected", True, True)
