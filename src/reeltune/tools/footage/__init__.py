"""Turning raw footage into captioned clips: the parts of prepare_clips.py."""
