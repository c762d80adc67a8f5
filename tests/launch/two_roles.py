"""A recipe with the shape of a distillation, in a few lines: a student, a critic and a frozen teacher.

With LoRA the two roles are adapters on one base. Other models run, without gradient, between the student's forward
and backward passes, and the student is updated on every second step only.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F

from reeltune.common import data, schedulers
from reeltune.common.models import lora, wan
from reeltune.common.run import Loss, Run, TrainConfig, launch


@dataclass(frozen=True)
class Config(TrainConfig):
    export_every: int = 2


def main(cfg):
    spec = wan.read_spec(cfg.model, cfg.base_model)
    cfg = cfg.for_model(spec)
    model = wan.build(spec, cfg)
    other = wan.build(spec, cfg) if cfg.full else lora.make_trainable(model, cfg, "critic")
    own, theirs = (None, None) if cfg.full else ("default", "critic")

    with Run(cfg, spec, recipe="two_roles") as run:
        clips = data.prepare(cfg, wan.Encoder(spec), run.world)
        student = run.train("student", model, adapter=own)
        critic = run.train("critic", other, adapter=theirs, lr=2 * cfg.lr, ema_decay=0, export=False)
        teacher = run.frozen("teacher", wan.build(spec, cfg)) if cfg.full else critic.model
        run.metadata["timesteps"] = [1000, 500]

        def predict(dit, adapter, batch, name):
            sigma = batch.uniform(f"{name} sigma")
            noisy = schedulers.add_noise(batch.latents, batch.normal(name), sigma)
            return dit(noisy, sigma, batch.conditioning, adapters=(adapter,) if adapter else ())

        def student_loss(batch):
            guess = predict(student.model, own, batch, "student")
            with torch.no_grad():
                target = 2 * predict(teacher, None, batch, "score") - predict(critic.model, theirs, batch, "score")
            return Loss(F.mse_loss(guess, target), batch.names)

        def critic_loss(batch):
            with torch.no_grad():
                target = predict(student.model, own, batch, "sample")
            return Loss(F.mse_loss(predict(critic.model, theirs, batch, "critic"), target), batch.names)

        for step in run.steps():
            if step > 0 and step % 2 == 0:
                stats = student.update(step, map(student_loss, clips.at(step)))
                run.log(step, {f"student_{name}": value for name, value in stats.items()})
            if step > 0:
                run.log(step, critic.update(step, map(critic_loss, clips.at(step))))
            if run.due(step, cfg.eval_every):
                with student.evaluating():
                    losses = (student_loss(batch) for batch in clips.at(1))
                    run.log(step, {"average_student_loss": run.mean(losses)})
            if run.due(step, cfg.export_every):
                run.export(step)
            if run.due(step, cfg.save_every):
                run.save(step)


if __name__ == "__main__":
    launch(main, Config)
