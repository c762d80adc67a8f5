"""A recipe that trains only a plain module, through a frozen transformer."""

import torch.nn.functional as F
from torch import nn

from reeltune.common import data
from reeltune.common.models import wan
from reeltune.common.run import Loss, Run, TrainConfig, launch


def main(cfg):
    spec = wan.read_spec(cfg.model, cfg.base_model)
    cfg = cfg.for_model(spec)
    layer = nn.Conv3d(spec.latent_channels, spec.latent_channels, 1)

    with Run(cfg, spec, recipe="frozen_base") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        dit, stem = run.frozen("transformer", wan.build(spec, cfg)), run.train("stem", layer)

        def loss(batch):
            velocity = dit(stem.model(batch.latents), batch.uniform("sigma"), batch.conditioning)
            return Loss(F.mse_loss(velocity, batch.normal("noise")))

        for step in filter(None, run.steps(clips)):
            run.log(step, stem.update(step, map(loss, clips.at(step))))
            run.save(step)


if __name__ == "__main__":
    launch(main, TrainConfig)
