"""Makes the bundled toy models and demo clips from nothing, and judges what they draw. See toy/README.md."""
