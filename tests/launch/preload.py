"""The last import of the process from which ranks are forked: what libraries would otherwise import in every rank."""

import gc

import diffusers.schedulers
import functorch.compile  # noqa: F401

for name in diffusers.schedulers.KarrasDiffusionSchedulers.__members__:
    getattr(diffusers, name)
gc.freeze()  # a rank's garbage collector would walk all these objects, and so copy their pages
