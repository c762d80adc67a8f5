"""Fine-tune and distil video diffusion transformers."""

from pathlib import Path

__version__ = "0.1.0"

ASSETS = Path(__file__).resolve().parent / "assets"
"""The bundled toy models and demo clips."""

if (ASSETS.parent / "common").is_file():  # a checkout without symbolic links, as is usual on Windows
    __path__.append(str(ASSETS.parents[2]))
