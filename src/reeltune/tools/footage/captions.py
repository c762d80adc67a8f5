"""Captioning clips with a vision-language model from transformers."""

from pathlib import Path
from typing import Any

import torch
from av.video.reformatter import VideoReformatter

from reeltune.common import console
from reeltune.common.data.media import video
from reeltune.common.data.rows import File
from reeltune.common.errors import UserError
from reeltune.common.memory import devices, preflight

_FRAMES = 8
_SIDE = 512  # pixels on a frame's longer side
_MAX_TOKENS = 160


def open_processor(name: str) -> Any:
    """Fetch the captioner's small files, so that a wrong name or a missing package shows before the long work."""
    from transformers import AutoProcessor

    processor = _load(AutoProcessor, name)
    if not (hasattr(processor, "video_processor") and processor.chat_template):
        raise UserError(
            f"--captioner {name} is no chat model that takes video. Name one, such as Qwen3-VL or SmolVLM2."
        )
    return processor


def _load(cls: Any, name: str, **options: Any) -> Any:
    try:
        return cls.from_pretrained(name, **options)
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise UserError(f"--captioner {name} cannot be opened: {reason} Check it, or pass --captioner none.") from None


class Captioner:
    """A loaded model that describes a clip from a few evenly spaced frames. The same clip gets the same words."""

    def __init__(self, name: str, processor: Any, instruction: str) -> None:
        from transformers import AutoModelForImageTextToText

        self._processor, self._instruction, self._device = processor, instruction, preflight.best_device()
        dtype = preflight.default_dtype(self._device)
        console.say(f"Captioning with {name}, on {self._device} in {dtype}.")
        self._model = _load(AutoModelForImageTextToText, name, dtype=dtype).eval()
        devices.place_encoder(self._model, self._device)

    @torch.no_grad()
    def __call__(self, path: Path) -> str:
        """The caption, on one line."""
        info = video.probe(File(str(path)), 1)
        scale, scaler = min(1, _SIDE / max(info.height, info.width)), VideoReformatter()
        wanted = torch.linspace(0, info.stored_frames - 1, _FRAMES).round().int().unique().tolist()
        frames = [
            torch.from_numpy(frame.rgb(round(info.height * scale), round(info.width * scale), scaler).copy())
            for index, frame in enumerate(video.timed_frames(File(str(path)), info))
            if index in wanted
        ]
        timing = {"total_num_frames": info.stored_frames, "fps": info.stored_frames / info.seconds}
        timing |= {"duration": info.seconds, "frames_indices": wanted}
        chat = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": self._instruction}]}]
        inputs = self._processor(
            text=[self._processor.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)],
            videos=[[torch.stack(frames).permute(0, 3, 1, 2)]],
            video_metadata=[timing],
            do_sample_frames=False,
            return_tensors="pt",
        ).to(self._device, self._model.dtype)
        tokens = self._model.generate(**inputs, max_new_tokens=_MAX_TOKENS, do_sample=False)[0]
        tokens = tokens[inputs["input_ids"].shape[1] :]
        text = " ".join(self._processor.decode(tokens, skip_special_tokens=True).split())
        cut_short = len(tokens) == _MAX_TOKENS and ". " in text
        return text[: text.rindex(". ") + 1] if cut_short else text
