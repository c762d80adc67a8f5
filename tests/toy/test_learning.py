"""Short forms of benchmarks/quality.py: the bundled toys draw their prompts, and a LoRA teaches them a new shape."""

import pytest
import torch
import torch.nn.functional as F

from recipes import hunyuan_lora, wan_lora
from reeltune import ASSETS
from reeltune.common import schedulers
from reeltune.common.models.wan import encoder
from reeltune.common.run import Loss, cli
from toy import clips, score

WAN, HUNYUAN = ASSETS / "toy-wan", ASSETS / "toy-hunyuan"
KNOWN, CONCEPT = clips.prompts(48)[::5], clips.prompts(8, (clips.CONCEPT,))
ENOUGH = 0.75


def follows(model, prompts, lora=None, **settings):
    videos = score.sample(score.open_pipeline(model, lora), prompts, steps=6, **settings)
    return score.Score.of(prompts, videos).follows


def short_run(recipe, folder, steps=50):
    """The default model and data."""
    flags = f"--steps {steps} --batch-size 4 --lr 6e-3 --sample-every 0 --eval-every 0".split()
    recipe.main(cli.parse(recipe.Config, [*flags, f"--output={folder / 'run'}", f"--cache={folder / 'cache'}"]))
    return folder / "run" / "lora"


def test_the_toy_follows_prompts_and_lacks_the_concept():
    assert follows(WAN, KNOWN) >= 0.9
    assert follows(WAN, CONCEPT[:4]) == 0


def test_the_toy_draws_stills():
    assert follows(WAN, clips.prompts(12, still=True), frames=1) >= 0.9


def test_a_lora_teaches_the_concept(tmp_path):
    assert follows(WAN, CONCEPT, short_run(wan_lora, tmp_path)) >= ENOUGH


def test_that_check_fails_if_the_target_has_the_wrong_sign(tmp_path, monkeypatch):
    def backwards(dit, batch, sigma):
        noise = batch.normal("noise")
        velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, batch.conditioning)
        return Loss(F.mse_loss(velocity, batch.latents - noise))

    monkeypatch.setattr(wan_lora, "flow_loss", backwards)
    assert follows(WAN, CONCEPT[:4], short_run(wan_lora, tmp_path)) == 0


@pytest.mark.parametrize(
    "wrong",
    [
        pytest.param(
            lambda mean, std: (torch.zeros_like(mean), torch.ones_like(std)),
            id="left out",
            marks=pytest.mark.exhaustive,
        ),
        pytest.param(lambda mean, std: (mean, 1 / std), id="inverted", marks=pytest.mark.exhaustive),
    ],
)
def test_that_check_fails_if_the_latents_are_normalised_wrongly(tmp_path, monkeypatch, wrong):
    statistics = encoder.statistics
    monkeypatch.setattr(encoder, "statistics", lambda spec: wrong(*statistics(spec)))
    assert follows(WAN, CONCEPT[:4], short_run(wan_lora, tmp_path)) == 0


def test_the_hunyuan_toy_follows_prompts():
    assert follows(HUNYUAN, KNOWN[:4]) >= ENOUGH


@pytest.mark.exhaustive
def test_a_lora_teaches_the_hunyuan_toy_the_concept(tmp_path):
    assert follows(HUNYUAN, CONCEPT[:4]) == 0
    assert follows(HUNYUAN, CONCEPT, short_run(hunyuan_lora, tmp_path, steps=200)) >= ENOUGH
