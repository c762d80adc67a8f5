"""Turn raw footage into a dataset: split it at cuts, crop black bars, drop what is of no use, and write captions.

python recipes/prepare_clips.py --input footage/ --output clips/

The input is only read. The same command continues after an interruption, and takes in footage that was added since.
"""

import importlib.util
import itertools
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import filelock
import xxhash
from tqdm import tqdm

from reeltune.common import console, files
from reeltune.common.data.media import video
from reeltune.common.data.rows import VIDEO_SUFFIXES, File, Unusable
from reeltune.common.data.store import threaded_map
from reeltune.common.errors import UserError
from reeltune.common.flags import Range, check_ranges
from reeltune.common.run import launch
from reeltune.tools.footage import captions, shots
from reeltune.tools.footage.cutter import Cutter
from reeltune.tools.footage.journal import Journal


@dataclass(frozen=True)
class Config:
    """Cut footage into captioned clips."""

    input: Path
    """A folder of videos, with its subfolders, or one video."""
    output: Path
    """The folder for the clips, which --data then takes."""
    captioner: str = "Qwen/Qwen3-VL-4B-Instruct"
    """The vision-language model that writes captions, as a Hub id or a folder; or `none`."""
    instruction: str = (
        "Write a caption for this video in two or three plain sentences. Say who or what is shown, what happens, the "
        "setting, and how the camera moves. Begin with the subject."
    )
    """What the captioner is asked."""
    seconds: Annotated[float, Range(at_least=1, at_most=30)] = 6.0
    """Long shots become clips of this length; a shot's last clip can be up to twice as long."""
    min_seconds: Annotated[float, Range(above=0)] = 1.0
    """Shorter shots are dropped."""

    def check(self) -> None:
        """Refuse bad flags and missing packages before any work."""
        check_ranges(self)
        if self.min_seconds > self.seconds:
            raise UserError(
                f"--min-seconds {self.min_seconds:g} would drop clips of --seconds {self.seconds:g}. Lower it."
            )
        if not self.input.exists():
            raise UserError(f"--input {self.input} does not exist. Check the path.")
        source, target = self.input.resolve(), self.output.resolve()
        if target.is_relative_to(source) or source.is_relative_to(target) or target.is_file():
            raise UserError(f"--output {self.output} must be a folder apart from --input {self.input}. Pick another.")
        needed = ["scenedetect", *(["torchvision", "num2words"] if self.captions else [])]
        if missing := [name for name in needed if importlib.util.find_spec(name) is None]:
            extra = "captions" if self.captions else "footage"
            raise UserError(
                f'{", ".join(missing)} not installed. In the reeltune folder, run: pip install -e ".[{extra}]"'
            )

    @property
    def captions(self) -> bool:
        """Whether a model writes captions."""
        return self.captioner.lower() != "none"


def find_films(source: Path) -> dict[str, Path]:
    """The videos under `source`, by an id that stays when they are moved or renamed."""
    paths = [source] if source.is_file() else sorted(source.rglob("*"))
    paths = [p for p in paths if p.is_file() and not any(part.startswith(".") for part in p.relative_to(source).parts)]
    films: dict[str, Path] = {}
    for path in (path for path in paths if path.suffix.lower() in VIDEO_SUFFIXES):
        digest, size = xxhash.xxh3_64(), path.stat().st_size
        with path.open("rb") as file:
            for part in range(16):  # samples, since reading a whole film would be slow
                file.seek(part * size // 16)
                digest.update(file.read(2**16))
        digest.update(size.to_bytes(8))
        if (same := films.setdefault(digest.hexdigest(), path)) != path:
            console.say(f"{path} is left out: it is a copy of {same}.")
    if not films:
        raise UserError(f"--input {source} has no video. These count: {' '.join(sorted(VIDEO_SUFFIXES))}")
    if others := [path for path in paths if path.suffix.lower() not in {*VIDEO_SUFFIXES, ".txt"}]:
        console.say(f"{len(others)} files are no videos and are left out, such as {others[0]}.")
    return films


def cut(cfg: Config, film: str, path: Path, start: float, journal: Journal, seen: shots.Duplicates) -> None:
    """Write one film's clips, from `start` seconds on."""
    media, stem = File(str(path)), re.sub(r"\W+", "-", path.stem)[:50].strip("-")
    info = video.probe(media, 1)
    cutter = Cutter(media, info)
    for note in filter(None, (info.remarks, cutter.sound_problem and f"no sound, as {cutter.sound_problem}")):
        console.say(f"{path}: {note}.")

    def keep_or_drop(stretch: shots.Stretch) -> dict[str, Any]:
        if stretch.dropped:
            return {"dropped": stretch.dropped}
        if original := seen.find(stretch.fingerprint):
            return {"dropped": "a duplicate", "of": original}
        name = f"{stem}-{film[:6]}-{round(stretch.start * 1000):08}.mp4"
        cutter.write(cfg.output / name, stretch)
        seen.add(name, stretch.fingerprint)
        return {"clip": name, "crop": stretch.crop, "bars": any(stretch.crop[:2]), "fingerprint": stretch.fingerprint}

    found = (shots.stretches(piece, cfg.min_seconds) for piece in shots.pieces(media, info, start, cfg.seconds))
    ahead = threaded_map(lambda _: next(found, None), itertools.count(), 1)  # it looks on while clips are encoded
    form = "{desc}: {percentage:3.0f}%|{bar}| {n:.0f}/{total:.0f} s [{elapsed}<{remaining}]"
    with tqdm(desc=console.plain(path.name), total=info.seconds, initial=start, bar_format=form, disable=None) as bar:
        while stretches := next(ahead):
            entries = [{"start": stretch.start, "end": stretch.end} | keep_or_drop(stretch) for stretch in stretches]
            journal.add(film=path.name, id=film, stretches=entries)
            bar.update(min(stretches[-1].end, info.seconds) - bar.n)
    journal.add(film=path.name, id=film, finished=True)


def write_captions(cfg: Config, films: dict[str, Path], journal: Journal, processor: Any) -> None:
    """Fill in the captions that are missing or empty. Without a model, a clip takes its film's .txt."""
    clips = {cfg.output / s["clip"]: film for film, s in journal.stretches() if "clip" in s}
    waiting = [clip for clip in clips if clip.exists() and not caption_bytes(clip)]
    model = captions.Captioner(cfg.captioner, processor, cfg.instruction) if processor and waiting else None
    for clip in tqdm(waiting, desc="captions", unit="clip", disable=None if model else True):
        text = model(clip).encode() if model else caption_bytes(films[clips[clip]]) if clips[clip] in films else b""
        if not caption_bytes(clip):  # it may have been written by hand in the meantime
            with files.atomic(clip.with_suffix(".txt")) as draft:
                draft.write_bytes(text)
            if model:
                journal.add(clip=clip.name, caption_written_by=cfg.captioner)
    if model:
        console.say(f"{len(waiting)} captions are model-written, by {cfg.captioner}. Read and correct them.")
    elif empty := sum(not caption_bytes(clip) for clip in waiting):
        console.say(f"{empty} captions are empty. Write them in the .txt files, or run again with a --captioner.")


def caption_bytes(clip: Path) -> bytes:
    """The content of the .txt beside a video, or nothing if that is missing or blank."""
    path = clip.with_suffix(".txt")
    return content if path.is_file() and (content := path.read_bytes()).strip() else b""


def summarise(journal: Journal) -> int:
    """Say what was kept, and what was dropped and why. Returns the number of clips."""
    counts: Counter[str] = Counter()
    seconds: Counter[str] = Counter()
    for _, stretch in journal.stretches():
        counts.update([reason := stretch.get("dropped", "kept"), *["bars"] * stretch.get("bars", 0)])
        seconds[reason] += stretch["end"] - stretch["start"]
    console.say(f"Kept {counts['kept']} clips, {seconds['kept']:.1f} s; {counts['bars']} had their bars cropped.")
    for reason, lost in seconds.most_common():
        if reason != "kept":
            console.say(f"Dropped {lost:.1f} s as {reason}, in {counts[reason]} places.")
    console.say(f"{journal.path} lists every place.")
    return counts["kept"]


def main(cfg: Config) -> None:
    cfg.check()
    films = find_films(cfg.input)
    processor = captions.open_processor(cfg.captioner) if cfg.captions else None
    cfg.output.mkdir(parents=True, exist_ok=True)
    try:
        lock = filelock.FileLock(cfg.output / ".lock").acquire(timeout=0)
    except filelock.Timeout:
        raise UserError(f"Another process is writing to {cfg.output}. Wait for it, or pick another --output.") from None
    with lock:
        for draft in cfg.output.glob(".draft-*"):  # of a process that was killed
            draft.unlink()
        journal = Journal(cfg.output, {"seconds": cfg.seconds, "min_seconds": cfg.min_seconds})
        finished = {line["id"] for line in journal.lines() if line.get("finished")}
        reached, seen = journal.reached(), shots.Duplicates(journal.fingerprints())
        for film, path in films.items():
            try:
                if film not in finished:
                    cut(cfg, film, path, reached[film], journal, seen)
            except Unusable as error:
                console.warn(f"{error.about(path)} The other films go on.")
        if not summarise(journal):
            raise UserError(f"--input {cfg.input} gave no clip. If its shots are short, lower --min-seconds.")
        write_captions(cfg, films, journal, processor)
    console.say(f"Train on them with --data {cfg.output}")


if __name__ == "__main__":
    launch(main, Config)
