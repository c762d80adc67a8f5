"""A new conditioning input: Wan with a LoRA, steered by an action vector from a column of the dataset.

The dataset's table, such as clips/metadata.jsonl, has a list of numbers in each row:
    {"file_name": "0.mp4", "caption": "a robot arm", "action": [1, 0]}

accelerate launch recipes/examples/action_conditioning.py --model MODEL --data clips/ --output runs/action
python recipes/generate.py --run runs/action --prompt "a robot arm" --extra "action=[1, 0]"
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from reeltune.common import data, schedulers
from reeltune.common.errors import UserError
from reeltune.common.flags import Range
from reeltune.common.models import wan
from reeltune.common.models.spec import Tensors
from reeltune.common.models.user_code import Conditioner
from reeltune.common.run import Loss, Run, TrainConfig, launch


class ActionEmbedding(Conditioner):
    """Embeds the action as one more text token. It starts at zero, which to Wan is a padding token."""

    def __init__(self, action_size: int, text_width: int) -> None:
        super().__init__(columns={"action": (action_size,)})
        self.hidden, self.output = nn.Linear(action_size, 256), nn.Linear(256, text_width, bias=False)
        nn.init.zeros_(self.output.weight)

    def forward(self, conditioning: Tensors, extra: Mapping[str, Any]) -> Tensors:
        text = conditioning["text"]
        token = self.output(F.silu(self.hidden(extra["action"])))[:, None].to(text.dtype)
        return conditioning | {"text": torch.cat([token, text], 1), "text_lengths": conditioning["text_lengths"] + 1}


@dataclass(frozen=True)
class Config(TrainConfig):
    """Fine-tune a Wan model to follow the dataset's `action` column."""

    action_lr: Annotated[float, Range(above=0)] = 1e-3
    """The learning rate of the action embedding, which starts from scratch."""


def flow_loss(dit: nn.Module, embedding: nn.Module, batch: data.Batch, sigma: Tensor) -> Loss:
    """Regress the velocity along the line from a clip (sigma 0) to noise (sigma 1), given the clip's action."""
    noise = batch.normal("noise")
    conditioning = embedding(batch.conditioning, batch.extra)
    velocity = dit(schedulers.add_noise(batch.latents, noise, sigma), sigma, conditioning)
    return Loss(F.mse_loss(velocity, noise - batch.latents), batch.names, sigma)


def main(cfg: Config) -> None:
    spec = wan.read_spec(cfg.model, cfg.base_model, files=cfg)
    if len(spec.transformers) > 1:
        raise UserError(f"--model {cfg.model} has two experts. This example trains a model with one transformer.")
    cfg = cfg.for_model(spec)
    shift = spec.training_shift(None, cfg.clip_size(spec))
    model = wan.build(spec, cfg)

    with Run(cfg, spec, recipe="action_conditioning") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world, columns=("action",))
        run.verify(clips, model)
        shape = clips.extra_shapes["action"]
        if shape is None or len(shape) != 1:
            raise UserError("The `action` column must hold a flat list of numbers in each row, such as [1, 0].")

        def adamw(named: Mapping[str, Tensor], lr: float) -> torch.optim.Optimizer:
            return torch.optim.AdamW(named.values(), lr, cfg.betas, cfg.eps, cfg.weight_decay, fused=True)

        embedding = ActionEmbedding(shape[0], spec.config["text_dim"])
        role = run.train("transformer", model, optimizer=lambda named: adamw(named, cfg.lr))
        action = run.train("action", embedding, optimizer=lambda named: adamw(named, cfg.action_lr))
        sampler = wan.Sampler(spec, role.model)

        def loss(batch: data.Batch, sigma: Tensor | None = None) -> Loss:
            sigma = schedulers.draw_sigma(batch.uniform("sigma"), "uniform", shift) if sigma is None else sigma
            return flow_loss(role.model, action.model, batch, sigma)

        for step in run.steps(clips):
            if step > 0:
                run.log(step, role.update(step, map(loss, clips.at(step)), also=[action]))
            if run.due(step, cfg.eval_every):
                with role.evaluating(), action.evaluating():
                    run.log(step, {clips.eval_name: run.mean(loss(*pair) for pair in clips.at_fixed_noise())})
            if run.due(step, cfg.sample_every):  # a prompt's action comes from --prompts, or from a clip
                with role.evaluating(), action.evaluating():
                    run.sample(step, sampler, [action.model.condition(prompt) for prompt in clips.prompts])
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
