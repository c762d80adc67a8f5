"""Small optimizers that keep their state in all the ways that third-party ones do."""

import torch


class Lion(torch.optim.Optimizer):
    """Elementwise, with lazily created bf16 state under a name that the run uses too."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for group in self.param_groups:
            for p in group["params"]:
                if p.grad is not None:
                    self.update(p, group)

    def update(self, p, group):
        average = self.state[p].setdefault("ema", torch.zeros_like(p, dtype=torch.bfloat16))
        p.sub_((0.9 * average + 0.1 * p.grad).sign(), alpha=group["lr"])
        average.lerp_(p.grad.bfloat16(), 0.01)


class Momentum(Lion):
    """Elementwise and smooth, so that layouts can be compared."""

    def update(self, p, group):
        average = self.state[p].setdefault("exp_avg", torch.zeros_like(p))
        self.state[p]["count"] = self.state[p].get("count", 0) + 1
        p.sub_(average.lerp_(p.grad, 0.5), alpha=group["lr"] / self.state[p]["count"])


class Prodigy(Lion):
    """Adapts one step size `d` from sums over all weights, and keeps it in its groups. It assigns to `.data`."""

    def __init__(self, params, lr):
        torch.optim.Optimizer.__init__(self, params, {"lr": lr, "d": 1e-2, "numerator": 0.0})
        self.count = 0

    @torch.no_grad()
    def step(self):
        self.count += 1
        first, denominator = self.param_groups[0], 0.0
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state.setdefault("start", p.flatten().clone())
                state["sum"] = state.get("sum", 0) + p.grad.flatten()[::2]
                first["numerator"] += torch.dot(p.grad.flatten(), state["start"] - p.flatten()).abs().item()
                denominator += state["sum"].abs().sum().item()
                p.data = p - group["lr"] * first["d"] / self.count * p.grad.sign()
        first["d"] += first["numerator"] / denominator


class Noisy(Lion):
    """Draws from the global generator, as stochastic rounding does."""

    def update(self, p, group):
        p.sub_(p.grad + torch.randn_like(p), alpha=group["lr"])


class Clipped(Lion):
    """Looks elementwise until a tensor's gradient is large."""

    def update(self, p, group):
        p.sub_(p.grad / p.grad.square().mean().sqrt().clamp(min=20), alpha=group["lr"])


class ScaledByWidth(Lion):
    """Takes no statistics, but reads the shape."""

    def update(self, p, group):
        p.sub_(p.grad, alpha=group["lr"] / p.shape[-1] ** 0.5)


class Counting(Lion):
    """Elementwise, with a step count in its groups."""

    def step(self):
        for group in self.param_groups:
            group["k"] = group.get("k", 0) + 1
        super().step()


class Combined(torch.optim.Optimizer):
    """Two optimizers as one, the usual way to give Muon only the matrices."""

    def __init__(self, params, lr, share_state):
        first, *rest = params
        self.parts = [torch.optim.Muon([first], lr), torch.optim.AdamW(rest, lr)]
        super().__init__([group for part in self.parts for group in part.param_groups], {})
        for part in self.parts if share_state else ():
            part.state = self.state

    def step(self):
        for part in self.parts:
            part.step()


class WithHistory(Lion):
    """Keeps a list as an attribute, where no checkpoint looks."""

    def step(self):
        self.history = [*getattr(self, "history", []), 1]
        super().step()

    def update(self, p, group):
        p.sub_(p.grad, alpha=group["lr"] / len(self.history))


def in_two_groups(kind, lr, **options):
    """LoRA+: a factory whose up-projections learn faster. Its third group is empty."""

    def factory(named):
        ups = [p for name, p in named.items() if "lora_B" in name]
        downs = [p for name, p in named.items() if "lora_B" not in name]
        return kind([{"params": downs}, {"params": ups, "lr": 4 * lr}, {"params": []}], lr=lr, **options)

    return factory
