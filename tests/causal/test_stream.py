"""generate.py on causal weights without their run, the memory that a stream asks for, and its file."""

import signal
from dataclasses import replace

import av
import numpy as np
import pytest
import torch
from PIL import Image

from recipes import generate
from reeltune.common.causal import kv_cache, stream
from reeltune.common.causal.kv_cache import CacheIndex, StaticKVCache, Window
from reeltune.common.causal.rollout import Rollout
from reeltune.common.causal.shots import Blocks
from reeltune.common.causal.stream import StreamingConfig
from reeltune.common.errors import UserError
from reeltune.common.memory import devices
from reeltune.common.models import wan
from reeltune.common.models.config import ModelConfig
from reeltune.common.run import cli
from reeltune.common.weights import export
from tests.causal import helpers

CPU = torch.device("cpu")
STUDENT = StreamingConfig(Blocks(2), Window(6, 2), 5.0, "", sigmas=(1.0, 0.5))


def frames(path):
    with av.open(path) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])


def run(output, flags):
    generate.main(cli.parse(generate.Config, f"--prompt red --height 32 --width 32 --output {output} {flags}".split()))
    return frames(output)


def exported(base, folder, streaming, full):
    """The flags that name the base's own weights, marked as causal."""
    dit = wan.build(wan.read_spec(str(base)), ModelConfig(full=full)).load_weights(CPU)
    weights = {name: value.detach() for name, value in dit.named_parameters() if value.requires_grad}
    export.write(dit, weights, folder, metadata=streaming.metadata())
    return f"--model {folder}/model" if full else f"--model {base} --lora {folder}/lora"


@pytest.mark.parametrize("full", [False, pytest.param(True, marks=pytest.mark.exhaustive)])
def test_exported_weights_take_a_start_image_without_their_run(three_heads, tmp_path, full):
    Image.new("RGB", (32, 32), "blue").save(tmp_path / "first.png")
    flags = f"--image {tmp_path}/first.png --frames 13"
    ours = run(
        tmp_path / "a.mp4", f"{exported(three_heads, tmp_path, replace(STUDENT, start_image=True), full)} {flags}"
    )
    named = f"--model {three_heads} --block-frames 2 --timesteps 1000 500 --window 6 --sink 2"
    assert len(ours) == 13 and np.array_equal(ours, run(tmp_path / "b.mp4", f"{named} {flags}"))
    with pytest.raises(UserError, match="takes no start image"):
        run(tmp_path / "c.mp4", f"--model {three_heads} {flags}")


@pytest.mark.parametrize("flags", ["--memory-gb 0", "--memory-gb nan", "--output {}/file/below/out.mp4"])
def test_a_bad_flag_is_named_before_the_model_is_read(tmp_path, flags):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match=flags.split()[0]):
        generate.main(cli.parse(generate.Config, f"--prompt red --model {tmp_path} {flags.format(tmp_path)}".split()))


@pytest.mark.parametrize(
    ("window", "blocks"), [(Window(6), 9), (Window(6, 2), 9), (Window(9, 2, True), 9), (Window(50, 2), 3)]
)
@pytest.mark.parametrize("caches", [1, 2])
def test_the_memory_that_a_stream_asks_for_is_what_its_caches_hold(dit, window, blocks, caches):
    conditioning = helpers.conditioning((2,) * blocks, batch=1, cuts=(2,))
    cache = StaticKVCache(CacheIndex(window), len(dit.blocks), 2 * blocks)
    rollout, most = Rollout(dit, conditioning, cache), 0
    for block in helpers.clip(conditioning, "clean").split(2, 2):
        rollout.commit(block)
        most = max(most, kv_cache.nbytes([cache]))
    height, width = 4 * dit.spec.spatial_scale, 6 * dit.spec.spatial_scale
    streaming = replace(STUDENT, window=window, sigmas=(), guidance=caches)
    asked = stream.check_memory(dit, streaming, (8 * blocks - 3, height, width), CPU)
    assert asked - wan.WanSpec.stream_decoder_bytes * height * width == caches * most


def test_a_window_that_cannot_fit_is_refused(dit, monkeypatch):
    size, gpu = (81, 32, 32), torch.device("cuda")
    monkeypatch.setattr(devices, "limit", lambda _: stream.check_memory(dit, STUDENT, size, CPU))
    stream.check_memory(dit, STUDENT, size, gpu)
    with pytest.raises(UserError, match="Lower --window"):
        stream.check_memory(dit, replace(STUDENT, window=Window(7, 2)), size, gpu)


def test_an_interrupted_stream_keeps_its_frames_and_a_failed_one_keeps_the_old_file(tmp_path):
    def chunks(count, error):
        yield from torch.zeros(count, 3, 16, 16, 3, dtype=torch.uint8)
        raise error

    for count, error in ((2, KeyboardInterrupt), (0, KeyboardInterrupt), (5, ValueError), (0, ValueError)):
        with pytest.raises(error):
            stream.write_stream(tmp_path / "out.mp4", chunks(count, error), 16)
        assert len(frames(tmp_path / "out.mp4")) == 6 and len(list(tmp_path.iterdir())) == 1
    with pytest.raises(OSError):  # the writer's failure stops the stream before its own
        stream.write_stream(tmp_path / "out.mp4/below.mp4", chunks(9, ValueError), 16)


@pytest.mark.gpu
@pytest.mark.parametrize("guided", [False, True])
def test_generate_replays_graphs_and_writes_what_it_would_without(three_heads, tmp_path, monkeypatch, guided):
    streaming = replace(STUDENT, sigmas=(), steps=2, guidance=3.0) if guided else STUDENT
    flags = f"{exported(three_heads, tmp_path, streaming, True)} --then blue --frames 45"
    replays, replay, load = [], torch.cuda.CUDAGraph.replay, stream.inference.load
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(None) or replay(graph))
    ours = run(tmp_path / "a.mp4", flags)
    monkeypatch.setattr(stream.inference, "load", lambda *args: not load(*args))
    assert np.array_equal(ours, run(tmp_path / "b.mp4", flags))
    assert len(replays) == (4 * 3 - 1) * (1 + guided)  # four blocks on a full window; the last is not committed


def test_sigterm_during_a_stream_leaves_a_playable_file(three_heads, tmp_path, monkeypatch, capsys):
    flags = f"{exported(three_heads, tmp_path, STUDENT, False)} --frames 401 --output {tmp_path}/out.mp4"
    commit = Rollout.commit

    def signalled(rollout, *args):
        if rollout.block == 2:
            assert callable(signal.getsignal(signal.SIGTERM)), "the signal would end the tests"
            signal.raise_signal(signal.SIGTERM)
        commit(rollout, *args)

    monkeypatch.setattr(Rollout, "commit", signalled)
    monkeypatch.setattr("sys.argv", f"generate.py --prompt red --height 32 --width 32 {flags}".split())
    with pytest.raises(SystemExit) as stop:
        cli.launch(generate.main, generate.Config)
    assert stop.value.code == 143 and len(frames(tmp_path / "out.mp4")) == 21
    assert "21 of 401" in capsys.readouterr().out and not list(tmp_path.glob(".draft*"))


def test_a_stream_that_is_not_finite_writes_no_video(three_heads, tmp_path, monkeypatch):
    flags = exported(three_heads, tmp_path, STUDENT, False)
    monkeypatch.setattr(Rollout, "velocity", lambda _, noisy, sigma: noisy * torch.nan)
    with pytest.raises(UserError, match=r"finite|NaN"):
        run(tmp_path / "out.mp4", f"{flags} --frames 5")
    assert not (tmp_path / "out.mp4").exists()
