"""The toy LTX-2: its pitch judge, its vocoder, the bundled files and the script that makes them."""

import pytest
import torch

from benchmarks import quality_ltx2
from reeltune import ASSETS
from reeltune.common.data.media import audio
from reeltune.common.data.rows import File
from toy import clips, ltx2, make_ltx2, score, tones


def tone(pitch, loudness=0.3):
    return tones.play(torch.tensor(float(pitch)), torch.tensor(loudness), 2.0)


@pytest.mark.parametrize("pitch", tones.PITCHES.values())
def test_the_judge_hears_each_pitch_also_through_the_vocoder(pitch):
    assert tones.judge(tone(pitch), tones.RATE) == pitch
    vocoder = ltx2.vocoder()
    assert tones.judge(vocoder(ltx2.log_mel(tone(pitch)[None]))[0], vocoder.config.output_sampling_rate) == pitch


def test_the_judge_refuses_silence_noise_chords_and_a_tone_that_changes():
    noise = 0.2 * torch.randn(2, 32000, generator=torch.Generator().manual_seed(0))
    changing = torch.cat([tone(300)[:, :16000], tone(500)[:, :16000]], 1)
    for sound in (tone(300, 0.01), tone(400), noise, tone(300) + noise, tone(300) + tone(1300), changing):
        assert tones.judge(sound, tones.RATE) is None


def test_the_demo_clips_sound_the_new_pitch():
    sound = audio.read(File(str(ASSETS / "demo-sound" / "07.mp4")), audio.Track(0.0, tones.RATE), 0, 2)
    assert tones.judge(torch.from_numpy(sound), tones.RATE) == tones.PITCHES[clips.CONCEPT]


def test_the_bundled_toy_is_small_and_follows_a_prompt_in_the_stock_pipeline():
    folder = ASSETS / "toy-ltx2"
    assert sum(path.stat().st_size for path in folder.rglob("*") if path.is_file()) < 5_000_000
    seen, heard = quality_ltx2.sample(score.open_pipeline(folder), clips.prompts(1))
    assert (seen.right("colour"), seen.right("shape"), heard) == (1, 1, 1)


@pytest.mark.exhaustive
def test_the_script_makes_a_pipeline_whose_vaes_give_their_guides_scale(tmp_path):
    for what in ("vaes", "transformer", "ship"):
        make_ltx2.main(cfg := make_ltx2.Config(what, tmp_path, tmp_path, seconds=1, batch_size=2, pool=192))
    pixels = torch.rand(1, 3, 5, 64, 64, generator=torch.Generator().manual_seed(0))
    shipped = score.open_pipeline(tmp_path / "toy-ltx2")
    statistics = shipped.vae.latents_mean, shipped.vae.latents_std
    found = shipped._normalize_latents(shipped.vae.encode(pixels).latent_dist.mode(), *statistics)
    expected = make_ltx2.load(cfg, "vaes")[0].encoder(pixels)[:, : ltx2.CHANNELS]
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.02)
