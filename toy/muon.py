"""Muon (Jordan et al., "Muon: An optimizer for hidden layers in neural networks") for convolutions.

PyTorch's takes only matrices, one at a time. This one stacks kernels of equal shape, since a toy is launch-bound.
"""

from collections import defaultdict

import torch
from torch import Tensor


class Muon:
    def __init__(self, weights: list[Tensor]) -> None:
        groups = defaultdict(list)
        for weight in weights:
            groups[weight.shape].append(weight)
        self.groups = [(group, torch.zeros_like(torch.stack(group).flatten(2))) for group in groups.values()]

    @torch.no_grad()
    def step(self, lr: float) -> None:
        for group, momentum in self.groups:
            grads = torch.stack([torch.zeros_like(w) if w.grad is None else w.grad for w in group]).flatten(2)
            x = grads.lerp(momentum.lerp_(grads, 0.1), 0.9)
            x /= x.norm(dim=(1, 2), keepdim=True) + 1e-12
            for _ in range(5):  # Newton-Schulz: brings every singular value near 1
                gram = x @ x.mT
                x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
            torch._foreach_mul_(group, 1 - 0.02 * lr)
            torch._foreach_sub_(group, list(x.view(len(group), *group[0].shape)), alpha=lr)
