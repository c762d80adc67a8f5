"""From a row's files to frames or latents, and from frames back to a file."""
