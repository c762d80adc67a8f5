"""The parts of generate.py and prepare_clips.py that training does not need."""
