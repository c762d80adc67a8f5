"""A recipe with an unknown elementwise optimizer in two groups, and a plain module on each side of the transformer."""

import torch
import torch.nn.functional as F
from torch import nn

from reeltune.common import data, schedulers
from reeltune.common.models import wan
from reeltune.common.run import Loss, Run, TrainConfig, launch
from tests.run.optimizers import Momentum, in_two_groups


def main(cfg):
    spec = wan.read_spec(cfg.model, cfg.base_model)
    cfg = cfg.for_model(spec)
    model = wan.build(spec, cfg)

    with Run(cfg, spec, recipe="plug_ins") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        role = run.train("transformer", model, optimizer=in_two_groups(Momentum, 1.0))
        stem = run.train("stem", nn.Conv3d(spec.latent_channels, spec.latent_channels, 1))
        layers = nn.Sequential(nn.Dropout(0.3), nn.Linear(model.hidden_size, 2))
        head = run.train("head", layers, optimizer=lambda named: torch.optim.Adafactor(named.values()))

        def loss(batch):
            sigma, noise = batch.uniform("sigma"), batch.normal("noise")
            noisy = stem.model(schedulers.add_noise(batch.latents, noise, sigma))
            if step == 2:  # a loss that reaches neither the transformer nor the head
                return Loss(noisy.square().mean(), batch.names)
            velocity, (features,) = role.model(noisy, sigma, batch.conditioning, features=(0,))
            return Loss(F.mse_loss(velocity, noise - batch.latents) + head.model(features).square().mean(), batch.names)

        for step in run.steps(clips):
            if step > 0:
                run.log(step, role.update(step, map(loss, clips.at(step)), also=[stem, head]))
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, TrainConfig)
