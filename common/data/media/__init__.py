"""Media files: probing them, decoding them to frames or latents, and writing frames to an mp4 file."""
