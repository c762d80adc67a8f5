"""Streaming long tuning (Yang et al., "LongLive"): streams that a student continues from one training step to the next.

Each step adds a chunk to every stream, which with the block before it is as long as a training clip. Between steps a
stream is only the latents of its sink and of its latest blocks. The KV cache is computed again from those, so a stream
holds no device memory while it waits, and is small enough for every checkpoint.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields, replace

import torch
from torch import Tensor

from reeltune.common import console, rng
from reeltune.common.causal import rollout
from reeltune.common.causal.batches import MultiShotBatch, MultiShotClips
from reeltune.common.causal.conditioning import BlockConditioning, make_conditioning
from reeltune.common.causal.config import StreamingConfig
from reeltune.common.causal.rollout import Generated, Past
from reeltune.common.errors import UserError
from reeltune.common.memory.preflight import has_bf16
from reeltune.common.models import wan
from reeltune.common.models.wan.encoder import Vae

_NO_CUT = 2**62
_DECODED_BEFORE = 2
"""Latent frames that are decoded before the one whose picture is wanted, as the VAE's context."""


@dataclass(frozen=True)
class StreamBatch(MultiShotBatch):
    """A micro-batch of streams. Its `block_conditioning` is that of the clip which teacher and critic score."""

    rollout_conditioning: BlockConditioning
    """That of the blocks in `past`, followed by the new ones."""
    past: Past | None
    """None at the streams' start."""
    overlap: Tensor
    """The old frames with which the scored clip begins. At the streams' start there are none."""


def count_chunks(sizes: Sequence[int], stream_blocks: int, generator_every: int) -> int:
    """The steps that a stream lasts, for at least `stream_blocks` blocks.

    The count shares no factor with `generator_every`. Otherwise the student would never be updated on some chunks.
    """
    if len(sizes) < 2 or stream_blocks <= len(sizes):
        raise UserError("--stage long needs --frames of two blocks or more, and --stream-frames above --frames.")
    chunks = math.ceil((stream_blocks - 1) / (len(sizes) - 1))
    while math.gcd(chunks, generator_every) > 1:
        chunks += 1
    return chunks


class Streams:
    """One stream for each slot of the global batch. All begin at one step, and change their prompt at one block."""

    layout_free = True
    """For `Run.keep`: the state is named by slot, so a launch of any layout finds its own in it."""

    def __init__(
        self,
        streaming: StreamingConfig,
        clips: MultiShotClips,
        spec: wan.WanSpec,
        device: torch.device,
        chunks: int,
        switch_share: float,
        seed: int,
    ) -> None:
        """A stream lasts for `chunks` steps, and changes its prompt with the probability `switch_share`."""
        self._streaming, self._clips, self._spec, self._device = streaming, clips, spec, device
        self._chunks, self._switch_share, self._seed = chunks, switch_share, seed
        self._sizes = [*clips.shape[2:], streaming.window.frames, streaming.window.sink]
        """What decides which latents are held. Streams cannot go on if a resume changes it."""
        self._vae: Vae | None = None
        self._first_step = self._chunks_done = 0
        self._cut = _NO_CUT
        """The first block under the second prompt."""
        self._kept: list[int] = []
        """The numbers of the blocks whose latents are held."""
        self._latents: dict[int, Tensor] = {}
        """By slot, on the host: along the frames, `Past.clean`, `Past.context` and `StreamBatch.overlap`."""

    def at(self, step: int) -> Iterator[StreamBatch]:
        """This rank's micro-batches. A new stream takes this step's prompt, and changes to its scene's next shot.

        After a scene's last shot it changes to the next step's prompt.
        """
        if not self._chunks_done:
            self._begin(step)
        scenes, others = (self._clips.shot_captions(self._first_step + n) for n in range(2))
        prompts = [[*shots, other[0]][:2] for shots, other in zip(scenes, others, strict=True)]
        for batch in self._clips.at(step):
            yield self._batch(batch, prompts[batch.first_slot : batch.first_slot + len(batch.names)])

    def extend(self, batch: StreamBatch, generated: Generated) -> None:
        """Make `generated` the continuation of these streams. Call it once a step for each batch, then `end_step`."""
        if self._chunks_done + 1 >= self._chunks:
            return
        old = batch.past[:2] if batch.past else (batch.overlap, batch.overlap)
        blocks, keep = self._kept + self._new_blocks(), self._blocks_to_keep()

        def kept(before: Tensor, new: Tensor) -> Tensor:
            parts = torch.cat([before, new], 2).split([self._size(block) for block in blocks], 2)
            return torch.cat([part for block, part in zip(blocks, parts, strict=True) if block in keep], 2)

        clean, context = kept(old[0], generated.clean), kept(old[1], generated.context)
        stored = torch.cat([clean, context, self._overlap(clean)], 2).cpu()
        self._latents |= dict(enumerate(stored, batch.first_slot))

    def end_step(self) -> dict[str, float]:
        """Move on to the next chunk, or to new streams. Returns `stream_blocks`, their length so far, for the log."""
        self._kept, self._chunks_done = self._blocks_to_keep(), self._chunks_done + 1
        length = self._kept[-1] + 1
        if self._chunks_done >= self._chunks:
            self.restore(None)
        return {"stream_blocks": length}

    def frames_cached(self) -> int:
        """The most frames whose keys and values a step holds, for the memory plan."""
        window, block = self._streaming.window, self._streaming.blocks.frames
        sizes = [*self._clips.sizes, *[block] * math.ceil(window.frames / block)]
        return rollout.frames_cached(sizes, window, first=len(sizes) - len(self._clips.sizes) + 1)

    def state(self) -> dict[str, Tensor]:
        """Where the streams stand, and the latents of this rank's slots."""
        own = {f"slot.{slot}": latents for slot, latents in self._latents.items()}
        position = [self._first_step, self._chunks_done, self._cut, *self._kept]
        return own | {"position": torch.tensor(position), "sizes": torch.tensor(self._sizes)}

    def restore(self, state: dict[str, Tensor] | None) -> None:
        """Take back `state`, which may hold other ranks' slots too. Without one, new streams begin."""
        if state and state["sizes"].tolist() != self._sizes:
            console.say("The checkpoint's streams have another --height, --width, --window or --sink. New ones begin.")
            state = None
        self._first_step, self._chunks_done, self._cut, *self._kept = state["position"].tolist() if state else [0, 0, 0]
        slots = self._clips.own_slots
        self._latents = {slot: state[f"slot.{slot}"] for slot in slots if state and self._chunks_done}

    def _begin(self, step: int) -> None:
        switches, when = torch.rand(2, generator=rng.generator(self._seed, step, "prompt switch")).tolist()
        chunk = 1 + int(when * (self._chunks - 1))
        self._first_step = step
        self._cut = 1 + chunk * (len(self._clips.sizes) - 1) if switches < self._switch_share else _NO_CUT

    def _batch(self, batch: MultiShotBatch, prompts: list[list[str]]) -> StreamBatch:
        streaming, new = self._streaming, self._new_blocks()
        blocks, sizes = self._kept + new, [self._size(block) for block in self._kept + new]

        def caption(block: int, first: str, second: str) -> str:
            return first if block < self._cut else streaming.scene_cut_prefix * (block == self._cut) + second

        captions = [[caption(block, *pair) for block in blocks] for pair in prompts]
        conditioning = make_conditioning(sizes, captions, self._clips.embed).to(self._device)
        # A recache happens once. When the old blocks run again, each simply reads its own prompt.
        cuts = [n for n, b in enumerate(blocks) if b == self._cut and (b in new or not streaming.window.recache)]
        past, overlap, start_image = None, batch.latents[:, :, :0], batch.latents[:, :, :1]
        if self._kept:
            slots = range(batch.first_slot, batch.first_slot + len(prompts))
            stored = torch.stack([self._latents[slot] for slot in slots]).to(self._device)
            clean, context, overlap = stored.split([sum(sizes[: -len(new)])] * 2 + [self._size(0)], 2)
            past, start_image = Past(clean, context, tuple(map(self._time, [*self._kept, new[0]]))), clean[:, :, :1]

        clip = self._clips.sizes
        scored = BlockConditioning(clip, conditioning.text, conditioning.prompts[-len(clip) :])
        if streaming.start_image:
            conditioning = replace(conditioning, first_frame=start_image if blocks[0] == 0 else None)
            scored = replace(scored, first_frame=overlap[:, :, :1] if past else start_image)
        values = {field.name: getattr(batch, field.name) for field in fields(batch)}
        values |= {"names": tuple(own[-1] for own in captions), "block_conditioning": scored}
        conditioning = replace(conditioning, cuts=frozenset(cuts))
        return StreamBatch(**values, rollout_conditioning=conditioning, past=past, overlap=overlap)

    def _size(self, block: int) -> int:
        return self._clips.sizes[0] if block == 0 else self._streaming.blocks.frames

    def _time(self, block: int) -> int:
        frames = self._size(0) + (block - 1) * self._size(1) if block else 0
        return frames + self._streaming.window.shot_gap * (block >= self._cut)

    def _new_blocks(self) -> list[int]:
        count = len(self._clips.sizes)
        return list(range(self._kept[-1] + 1, self._kept[-1] + count) if self._kept else range(count))

    def _blocks_to_keep(self) -> list[int]:
        """After this step: the sinks' blocks, the recent ones in the window, and one more as their context."""
        window, new = self._streaming.window, self._new_blocks()
        recent = math.ceil(max(window.frames - window.sink, self._size(0) + _DECODED_BEFORE) / self._size(1))
        return [
            block
            for block in self._kept + new
            if self._time(block) < window.sink or block > new[-1] - recent or (window.shot_sink and block == self._cut)
        ]

    @torch.no_grad()
    def _overlap(self, clean: Tensor) -> Tensor:
        """The stream's last frames as the start of a clip, whose first latent frame encodes a single picture."""
        vae = self._vae = self._vae or Vae(self._spec, self._device)
        first = clean.shape[2] - self._size(0)
        with torch.autocast(self._device.type, torch.bfloat16, enabled=has_bf16(self._device)):
            pictures = vae.decode_latents(clean[:, :, max(0, first - _DECODED_BEFORE) : first + 1])[:, :, -1:]
            still = vae.encode_pixels(pictures)
        return torch.cat([still.float(), clean[:, :, first + 1 :]], 2)
