"""Benchmarks of the data path: start-up time, memory, and GPU utilisation while encoding.

    python benchmarks/data.py rows                      # start-up from 10,000 to 100,000 rows
    python benchmarks/data.py long                      # memory for a one-hour video
    python benchmarks/data.py pictures                  # time for long GIFs and folders, memory for huge photos
    python benchmarks/data.py busy --footage FOLDER     # needs a GPU, and real mp4 files of 5 s or more

All but `busy` time the data path alone: a stand-in takes the encoders' place. Each start is a new process.
Exits with 1 if a target is missed.
"""

import argparse
import json
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import av
import numpy as np
import torch
from PIL import Image

from reeltune import ASSETS
from reeltune.common import data
from reeltune.common.distributed.world import World
from reeltune.common.models.spec import Spec, Tensors

LATENT_BYTES = 2**14


class StandInEncoder:
    """An encoder that returns constants, so that only the data path is timed."""

    text_identity = video_identity = "stand-in"
    required_media = optional_media = ()
    spec = Spec(
        family="wan", folder=Path(), hub_id=None, config={}, transformers={}, identity="", needs_image=False,
        latent_channels=16, spatial_scale=8, size_multiple=16, temporal_scale=4, fps=16, height=16, width=16,
        frames=81, shift=1, sample_steps=1, guidance=1, defaults={},
    )  # fmt: skip

    def text(self, device: torch.device) -> Any:
        return nullcontext(lambda captions: [{"text": torch.ones(4, 8)} for _ in captions])

    def video(self, device: torch.device) -> Any:
        return nullcontext(lambda media: {"latents": torch.ones(16, 1, 16, LATENT_BYTES // 1024)})


def start(folder: Path, flags: dict[str, Any]) -> None:
    """Prepare the data and load 201 steps. Prints the time to the first batch and the peak memory, as JSON."""
    cfg = data.DataConfig(data=(str(folder / "clips"),), cache=folder / "cache", output=folder / "run", **flags)
    imported = time.process_time()
    clips = data.prepare(cfg, StandInEncoder(), World.single("cpu"))  # type: ignore[arg-type]
    next(clips.at(1))
    ready, cpu = time.time(), time.process_time()
    for step in range(2, 202):
        next(clips.at(step))
    # getrusage would report the parent's peak, if that was higher.
    peak = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) / 2**10
    print(json.dumps({"ready": ready, "cpu": cpu, "own": cpu - imported, "peak": peak, "samples": len(clips)}))


def timed_start(title: str, folder: Path, **flags: Any) -> dict[str, float]:
    """Run `start` in a new process, and print its result."""
    began = time.time()
    command = [sys.executable, __file__, "start", "--folder", str(folder), "--flags", json.dumps(flags)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr[-3000:])
    result = json.loads(done.stdout.splitlines()[-1])
    result["seconds"] = result["ready"] - began
    print(
        f"{title}: {result['samples']:,} samples, first batch after {result['seconds']:.1f} s "
        f"({result['cpu']:.1f} s of CPU, {result['own']:.1f} after the imports), peak {result['peak']:.0f} MiB",
        flush=True,
    )
    return dict(result)


def rows(folder: Path, counts: list[int]) -> dict[str, bool]:
    """Time first and cached starts on a sidecar folder of distinct pictures, which grows to each row count."""
    cached = []
    for made, count in zip([0, *counts], counts, strict=False):
        for number in range(made, count):
            path = folder / "clips" / f"{number // 1000:03}" / f"{number:06}.png"
            path.parent.mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 16), tuple(number.to_bytes(3, "big"))).save(path)
            path.with_suffix(".txt").write_text(f"Picture number {number} of a set in which no two captions agree.")
        timed_start(f"{count:,} rows, {count - made:,} of them new", folder)
        cached.append(timed_start(f"{count:,} rows, cached", folder))
    small, large = cached[0], cached[-1]
    added = (counts[-1] - counts[0]) * LATENT_BYTES / 2**20
    print(f"{added:,.0f} MiB more latents took {large['peak'] - small['peak']:.0f} MiB more memory")
    return {
        "a cached start takes under 30 s": large["seconds"] < 30,
        "time grows no more than linearly": large["cpu"] / small["cpu"] <= counts[-1] / counts[0],
        "latents stay on disk": large["peak"] - small["peak"] < added / 4,
    }


def long_video(folder: Path) -> dict[str, bool]:
    """Compare peak memory for 6 and 60 minutes of 180x320 video at 24 fps, all of which --buckets decodes."""
    texture = np.asarray(
        Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8)).resize((320, 180))
    )
    data.write_video(folder / "segment.mp4", np.stack([np.roll(texture, 2 * n, 1) for n in range(240)]), 24)
    peaks = []
    for minutes in (6, 60):
        path = folder / f"{minutes}" / "clips" / "long.mp4"
        path.parent.mkdir(parents=True)
        path.with_suffix(".txt").write_text("A long video.")
        with av.open(str(path), "w") as out:
            stream = None
            for repeat in range(6 * minutes):
                with av.open(str(folder / "segment.mp4")) as segment:
                    stream = stream or out.add_stream_from_template(segment.streams.video[0])
                    for packet in segment.demux(video=0):
                        if packet.pts is not None and packet.dts is not None:
                            shift = round(10 * repeat / packet.time_base)
                            packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts + shift, stream
                            out.mux(packet)
        peaks.append(timed_start(f"{minutes} minutes", path.parents[1], buckets=True, height=96, width=160)["peak"])
    print(f"the hour is {3600 * 24 * 180 * 320 * 3 / 2**20:,.0f} MiB as RGB")
    return {"ten times the length takes under 64 MiB more": peaks[1] - peaks[0] < 64}


def pictures(folder: Path) -> dict[str, bool]:
    """Time a GIF and a folder of 330 and 3,300 frames of 96x160, and find the memory for eight 100-megapixel photos."""
    texture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (12, 20, 3), np.uint8))
    scene, targets = np.asarray(texture.convert("L").resize((160, 96))), {}
    for name in ("a.gif", "frames"):
        seconds = []
        for count in (330, 3300):
            (clips := folder / f"{name}{count}" / "clips").mkdir(parents=True)
            (clips / "metadata.csv").write_text(f"video,caption\n{name},An animation.\n")
            first, *rest = (Image.fromarray(np.roll(scene, n, 1)) for n in range(count))
            if name == "a.gif":
                first.save(clips / name, save_all=True, append_images=rest, duration=60)
            else:
                (clips / name).mkdir()
                for number, image in enumerate([first, *rest]):
                    image.save(clips / name / f"{number}.png")
            flags = {"buckets": True, "height": 96, "width": 160, "frames": 33}
            seconds.append(timed_start(f"{name}, {count:,} frames", clips.parent, **flags)["own"])
        targets[f"{name}: ten times the frames take under 15 times as long"] = seconds[1] < 15 * seconds[0]

    for ending in ("jpg", "png"):
        peaks = []
        for size in ((1225, 816), (12250, 8160)):
            (clips := folder / f"{ending}{size[0]}" / "clips").mkdir(parents=True)
            texture.resize(size, Image.Resampling.NEAREST).save(photo := clips / f"0.{ending}")
            for number in range(1, 8):  # bytes after the end make each a different file to the cache
                photo.with_stem(str(number)).write_bytes(photo.read_bytes() + bytes(number))
            title = f"eight {ending} photos of {size[0]}x{size[1]}"
            peaks.append(timed_start(title, clips.parent, height=480, width=832, trigger="photo")["peak"])
        targets[f"{ending}: 100 megapixels take under 600 MiB more than one"] = peaks[1] - peaks[0] < 600
    return targets


def full_size_vae(folder: Path) -> Path:
    """The bundled toy pipeline with a Wan 2.1 VAE of the real size, with random weights."""
    from diffusers import AutoencoderKLWan

    shutil.copytree(ASSETS / "toy-wan", folder, ignore=shutil.ignore_patterns("vae", "reeltune.json"))
    AutoencoderKLWan().save_pretrained(folder / "vae")
    config = folder / "transformer" / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"in_channels": 16, "out_channels": 16}))
    return folder


@contextmanager
def utilisation() -> Iterator[list[tuple[float, float]]]:
    """Collect GPU utilisation from nvidia-smi ten times a second, as (time, share)."""
    readings: list[tuple[float, float]] = []
    device = f"GPU-{torch.cuda.get_device_properties(0).uuid}"
    command = ["nvidia-smi", "-i", device, "-lms", "100"]
    command += ["--query-gpu=utilization.gpu", "--format=csv,noheader,nounits"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        lines = (line for line in process.stdout or () if line.strip().isdigit())

        def collect() -> None:
            for line in lines:
                readings.append((time.monotonic(), int(line) / 100))

        threading.Thread(target=collect, daemon=True).start()
        try:
            yield readings
        finally:
            process.terminate()


def busy(folder: Path, footage: Path, count: int, size: list[int], gate: Path | None) -> dict[str, bool]:
    """Measure GPU utilisation from the last encoded caption to the last encoded clip, without loading the VAE."""
    from reeltune.common.models import wan

    files = sorted(footage.glob("*.mp4"))
    for name, amount in (("warm", 1), ("clips", count)):
        (folder / name).mkdir()
        for number in range(amount):
            path = Path(shutil.copyfile(files[number % len(files)], folder / name / f"{number}.mp4"))
            with path.open("ab") as file:  # an empty mp4 box makes each copy a different file to the cache
                file.write(b"\0\0\0\x10free" + f"{name[0]}{number:07}".encode())
            path.with_suffix(".txt").write_text("a video")

    marks: dict[str, float] = {}

    class TimedEncoder(wan.Encoder):
        """Records in `marks` when each phase of encoding begins and ends."""

        @contextmanager
        def text(self, device: torch.device) -> Iterator[Callable[[list[str]], list[Tensors]]]:
            with super().text(device) as encode:
                yield encode
            marks["begin"] = time.monotonic()

        @contextmanager
        def video(self, device: torch.device) -> Iterator[Callable[[Tensors], Tensors]]:
            marks["loading"] = time.monotonic()
            with super().video(device) as encode:
                marks["loaded"] = time.monotonic()
                yield encode
                if device.type == "cuda":
                    torch.cuda.synchronize()
                marks["end"] = time.monotonic()

    world = World.single("cuda:0" if torch.cuda.is_available() else "cpu")
    encoder = TimedEncoder(wan.read_spec(str(full_size_vae(folder / "model")), None))
    cfg = data.DataConfig(frames=size[0], height=size[1], width=size[2], output=folder / "run")
    data.prepare(replace(cfg, data=(str(folder / "warm"),), cache=folder / "warm-cache"), encoder, world)
    if world.device.type != "cuda":
        sys.exit("Encoding works, but there is no GPU to measure.")
    while gate and not gate.exists():
        time.sleep(0.1)
    with utilisation() as readings:
        data.prepare(replace(cfg, data=(str(folder / "clips"),), cache=folder / "cache"), encoder, world)
    first, encoding = marks["loading"] - marks["begin"], marks["end"] - marks["loaded"]
    shares = [share for when, share in readings if marks["loaded"] <= when <= marks["end"]]
    share = float(np.mean(shares)) * encoding / (first + encoding)
    print(
        f"{torch.cuda.get_device_name()}, {len(os.sched_getaffinity(0))} cores, {count} clips of {size}: "
        f"{first:.2f} s to decode the first, {marks['loaded'] - marks['loading']:.2f} s to load the VAE, "
        f"then {encoding / count:.2f} s a clip at {np.mean(shares):.1%} ({len(shares)} readings). "
        f"Busy {share:.1%} with the first decode counted as idle."
    )
    return {"the GPU is busy at least 85% of the time": share >= 0.85}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("part", choices=["rows", "long", "pictures", "busy", "start"], metavar="PART")
    parser.add_argument("--rows", type=int, nargs="+", default=[10_000, 100_000])
    parser.add_argument("--footage", type=Path)
    parser.add_argument("--clips", type=int, default=10)
    parser.add_argument("--size", type=int, nargs=3, default=[81, 480, 832], metavar=("FRAMES", "HEIGHT", "WIDTH"))
    parser.add_argument("--gate", type=Path, help="after warming up, wait until this file exists")
    parser.add_argument("--folder", type=Path, help="work here, and keep the files")
    parser.add_argument("--flags", type=json.loads, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "start":
        return start(args.folder, args.flags)
    if args.part == "busy" and not (args.footage and any(args.footage.glob("*.mp4"))):
        parser.error("busy needs --footage, a folder with mp4 files")
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        if args.part == "busy":
            targets = busy(folder, args.footage, args.clips, args.size, args.gate)
        elif args.part == "rows":
            targets = rows(folder, args.rows)
        else:
            targets = long_video(folder) if args.part == "long" else pictures(folder)
    for target, met in targets.items():
        print(f"{'met' if met else 'MISSED'}: {target}")
    sys.exit(not all(targets.values()))


if __name__ == "__main__":
    main()
