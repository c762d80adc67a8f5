"""Machines that are not as we would like them, as stand-ins with the true files and error messages."""

import os
import platform
import warnings
from types import SimpleNamespace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.errors import UserError
from reeltune.common.memory import cgroups, devices, offload, preflight
from reeltune.common.memory.devices import GIB
from reeltune.kernels import gate_residual, launch

OLD_DRIVER = (
    "The NVIDIA driver on your system is too old (found version 12020). Please update your GPU driver by downloading "
    "and installing a new version from the URL: http://www.nvidia.com/Download/index.aspx"
)
NO_DRIVER = "Found no NVIDIA driver on your system. Please check that you have an NVIDIA GPU and installed a driver"
NO_COMPILER = "Failed to find C compiler. Please specify via CC environment variable or set triton.knobs.build.impl."
WSL2 = "6.6.87.2-microsoft-standard-WSL2"
CPU = torch.device("cpu")


def raising(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Makes a machine with one PCI device, whose CUDA does not start."""

    def make(vendor="0x10de", kind="0x030000", cuda="13.0", error=OLD_DRIVER):
        def is_available():
            warnings.warn(f"CUDA initialization: {error}", stacklevel=1)
            return False

        (slot := tmp_path / "0000:01:00.0").mkdir()
        (slot / "vendor").write_text(f"{vendor}\n")
        (slot / "class").write_text(f"{kind}\n")
        monkeypatch.setattr(preflight, "PCI_DEVICES", tmp_path)
        monkeypatch.setattr(preflight, "DRIVER_FILES", ())
        monkeypatch.setattr(torch.version, "cuda", cuda)
        monkeypatch.setattr(torch.cuda, "is_available", is_available)
        monkeypatch.setattr(torch.cuda, "init", raising(RuntimeError(error)))
        for name in ("CUDA_VISIBLE_DEVICES", "ACCELERATE_USE_CPU"):
            monkeypatch.delenv(name, raising=False)

    return make


@pytest.mark.parametrize(
    ("state", "cause"),
    [
        ({}, r"built for CUDA 13\.0.*too old \(found version 12020\).*Update the driver"),
        ({"error": NO_DRIVER, "kind": "0x030200"}, "Found no NVIDIA driver"),
        ({"cuda": None}, "built without CUDA"),
    ],
)
def test_an_unusable_gpu_is_refused_with_its_cause(machine, state, cause):
    machine(**state)
    with pytest.raises(UserError, match=f"{cause}.*CUDA_VISIBLE_DEVICES"):
        preflight.best_device()


@pytest.mark.filterwarnings("ignore:CUDA initialization")
@pytest.mark.parametrize(
    ("state", "env"),
    [
        ({}, {"CUDA_VISIBLE_DEVICES": ""}),
        ({}, {"CUDA_VISIBLE_DEVICES": "-1"}),
        ({}, {"ACCELERATE_USE_CPU": "True"}),
        ({"vendor": "0x8086"}, {}),
        ({"kind": "0x040300"}, {}),
    ],
    ids=["hidden", "-1", "--cpu", "Intel", "NVIDIA's audio"],
)
def test_the_cpu_serves_when_asked_for_or_alone(machine, monkeypatch, state, env):
    machine(**state)
    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert preflight.best_device() == CPU


def test_a_gpu_that_torch_was_not_built_for_is_refused(monkeypatch):
    error = torch.AcceleratorError("CUDA error: no kernel image is available for execution on the device\nSearch for")
    monkeypatch.setattr(torch, "ones", raising(error))
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (12, 0))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "NVIDIA GeForce RTX 5090")
    with pytest.raises(UserError, match=r"RTX 5090 \(compute capability 12\.0\): CUDA error: no kernel image"):
        preflight.check_gpu.__wrapped__(CPU)


def test_without_a_c_compiler_the_references_run(monkeypatch, capsys):
    monkeypatch.setattr(launch, "HAS_TRITON", True)
    monkeypatch.setattr(launch, "INTERPRETED", True)  # so that a CPU takes the GPU's path
    monkeypatch.setattr(launch.triton.JITFunction, "run", raising(RuntimeError(NO_COMPILER)))
    x, y, gate = torch.randn(1, 4, 8), torch.randn(1, 4, 8), torch.randn(1, 1, 8)
    with pytest.raises(RuntimeError, match="C compiler"):
        gate_residual.gate_residual(x, y, gate)
    preflight.check_gpu.__wrapped__(CPU)
    assert "Triton cannot build kernels here (Failed to find C compiler)" in capsys.readouterr().err
    torch.testing.assert_close(gate_residual.gate_residual(x, y, gate), x + y * gate)


@pytest.mark.parametrize(("capable", "dtype"), [(True, torch.bfloat16), (False, torch.float32)])
def test_a_gpu_without_bf16_computes_in_fp32(monkeypatch, capsys, capable, dtype):
    monkeypatch.setattr(
        torch.cuda, "is_bf16_supported", lambda including_emulation=True: capable or including_emulation
    )
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "Tesla T4")
    assert preflight.default_dtype(torch.device("cuda")) == dtype
    assert ("Tesla T4 has no bf16" in capsys.readouterr().err) != capable


@pytest.mark.parametrize(("release", "expandable"), [(WSL2, False), ("6.8.0-45-generic", True)])
def test_wsl2_goes_without_expandable_segments(monkeypatch, capsys, release, expandable):
    monkeypatch.setattr(platform, "release", lambda: release)
    monkeypatch.setattr(os, "environ", {})
    devices.avoid_fragmentation()
    preflight.check_gpu.__wrapped__(CPU)
    assert ("expandable_segments:True" in os.environ.values()) == expandable
    assert ("Under WSL2" in capsys.readouterr().err) != expandable


def test_when_pinning_is_capped_the_rest_is_unpinned_for_the_batches(monkeypatch, capsys):
    pinned = {}

    def register(address, size, flags):
        if sum(pinned.values()) + size > 1000:
            return 2  # cudaErrorMemoryAllocation
        pinned[address] = size
        return 0

    runtime = SimpleNamespace(cudaHostRegister=register, cudaHostUnregister=pinned.pop)
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    monkeypatch.setattr(offload, "_copy_stream", lambda device: SimpleNamespace(synchronize=lambda: None))
    pinner, totals = offload._Pinner(CPU), []
    for host in (buffers := [torch.zeros(400, dtype=torch.uint8) for _ in range(5)]):
        pinner.pin(host)
        totals.append(sum(pinned.values()))
    assert totals == [400, 800, 0, 0, 0] and len(buffers) == 5
    assert capsys.readouterr().err.count("pins no more host memory (CUDA error 2)") == 1


@pytest.mark.gpu
def test_offloading_survives_a_real_refusal_to_pin(monkeypatch):
    device = torch.device("cuda", 0)
    pinner = offload._Pinner(device)
    monkeypatch.setattr(offload, "_pinner", lambda device: pinner)
    host = offload._pinned(2**20, device)
    assert host.is_pinned()
    pinner.pin(host)  # CUDA refuses to pin memory twice
    values = torch.randn(2**20, device=device)
    expected = values.clone()
    buffer = offload.PinnedBuffer([values.untyped_storage()], lambda size: offload._pinned(size, device))
    assert not host.is_pinned() and not buffer.host.is_pinned()
    buffer.release()
    buffer.prefetch()
    buffer.wait()
    assert torch.equal(values, expected)


def cgroup_tree(root, version, limits, used):
    """Groups as Slurm nests them, each with a limit in GiB or None. Returns the text of /proc/self/cgroup."""
    names = ["slurm", "uid_1000", "job_42", "step_0", "task_0"][: len(limits)]
    for depth, (limit, taken) in enumerate(zip(limits, used, strict=True), 1):
        (group := root.joinpath("memory" if version == 1 else "", *names[:depth])).mkdir(parents=True)
        if version == 1:
            least = min([GIB * n for n in limits[:depth] if n] or [9223372036854771712])
            stat = f"cache 1\nrss 0\nhierarchical_memory_limit {least}\ntotal_cache {GIB}\ntotal_rss {taken * GIB}\n"
        else:
            stat = f"anon {taken * GIB}\nfile {GIB}\nshmem 0\n"
            (group / "memory.max").write_text(f"{limit * GIB if limit else 'max'}\n")
        (group / "memory.stat").write_text(stat)
    path = "/".join(names)
    return (
        f"5:cpu,cpuacct:/other\n4:memory:/{path}\n1:name=systemd:/system.slice\n" if version == 1 else f"0::/{path}\n"
    )


def host_free(root, membership):
    (root / "cgroup").write_text(membership)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cgroups, "MOUNT", root)
        patch.setattr(cgroups, "MEMBERSHIP", root / "cgroup")
        patch.setattr(devices.psutil, "virtual_memory", lambda: SimpleNamespace(available=500 * GIB))
        return devices.host_free() / GIB


@given(st.sampled_from([1, 2]), st.lists(st.none() | st.integers(8, 900), min_size=1, max_size=5))
def test_the_tightest_of_nested_groups_limits_the_host(tmp_path_factory, version, limits):
    root, used = tmp_path_factory.mktemp("cgroup"), range(len(limits), 0, -1)  # a parent has other children too
    expected = min([500, *(limit - taken for limit, taken in zip(limits, used, strict=True) if limit)])
    assert host_free(root, cgroup_tree(root, version, limits, used)) == expected


@pytest.mark.parametrize(
    ("version", "membership"), [(1, "9:memory:/docker/3f2a\n"), (2, "0::/\n"), (2, "0::/pods/a\n")]
)
def test_in_a_container_the_root_is_the_group(tmp_path, version, membership):
    cgroup_tree(tmp_path / "host", version, [32], [2])
    root = tmp_path / "container"
    (root / "memory" if version == 1 else root).parent.mkdir(exist_ok=True)
    next((tmp_path / "host").rglob("slurm")).rename(root / "memory" if version == 1 else root)
    assert host_free(root, membership) == 30
