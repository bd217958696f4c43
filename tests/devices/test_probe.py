"""The probe, container limits, and loading back ends."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from devices.rpc_workers import Worker
from support import run_python

import llamaaddon
from llamaaddon import AddonModel, BackendError
from llamaaddon._host import backends, system
from llamaaddon.cli import main
from llamaaddon.devices import serving

GIB = 2**30


def test_the_probe_agrees_with_the_system():
    report = llamaaddon.probe()
    assert json.loads(json.dumps(report)) == report
    assert re.match(r"\d+\.\d+", report["llama_cpp"])
    assert 1 <= report["cpu"]["cores"] <= report["cpu"]["logical_cores"] <= os.cpu_count()
    assert 0 < report["memory"]["free"] < report["memory"]["total"] <= psutil.virtual_memory().total
    [cpu] = [device for device in report["devices"] if device["kind"] == "cpu"]
    assert (cpu["name"], cpu["free"]) == ("CPU", report["memory"]["free"])
    assert report["backends"]["rpc"]["status"] == "ready"
    if sys.platform == "linux":
        flags = Path("/proc/cpuinfo").read_text().split()
        assert ("AVX2" in report["cpu"]["features"]) == ("avx2" in flags)


def test_the_command_says_how_to_get_a_back_end_that_is_not_built_in(capsys):
    absent = "hip" if sys.platform == "darwin" else "metal"
    assert main(["probe"]) == 0
    assert re.search(
        rf"{absent} +not built in +pip install .*GGML_{absent.upper()}=ON", capsys.readouterr().out
    )
    assert main(["probe", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert report["backends"][absent]["status"] == "not built in"
    assert "CPU" in [device["name"] for device in report["devices"]]


def test_a_context_size_needs_a_model(capsys):
    assert main(["probe", "--context-size", "512"]) == 1
    assert "-m MODEL" in capsys.readouterr().err


@pytest.fixture
def control_groups(tmp_path, monkeypatch):
    """Puts this process in a stand-in hierarchy, on a machine with 64 GiB of RAM and 8 of swap."""

    def install(membership, files):
        for name, content in {"self": membership, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(f"{content}\n")

    ram = psutil.virtual_memory()._replace(total=64 * GIB, available=60 * GIB)
    swap = psutil.swap_memory()._replace(total=8 * GIB, free=7 * GIB)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: ram)
    monkeypatch.setattr(psutil, "swap_memory", lambda: swap)
    monkeypatch.setattr(system, "_CGROUPS", tmp_path)
    monkeypatch.setattr(system, "_MEMBERSHIP", tmp_path / "self")
    return install


VERSION_2 = {
    "pod/cpu.max": "150000 100000",
    "pod/memory.max": 4 * GIB,
    "pod/memory.current": 3 * GIB,
    "pod/memory.stat": f"anon {GIB}\nactive_file {GIB}\ninactive_file {GIB}",
    "pod/job/cpu.max": "max 100000",
    "pod/job/memory.max": "max",
    "pod/job/memory.swap.max": 2 * GIB,
    "pod/job/memory.swap.current": GIB,
}
VERSION_1 = {
    "cpu/cpu.cfs_quota_us": 50000,
    "cpu/cpu.cfs_period_us": 100000,
    "memory/memory.limit_in_bytes": 4 * GIB,
    "memory/memory.usage_in_bytes": 3 * GIB,
    "memory/memory.stat": f"inactive_file 0\ntotal_active_file {GIB}\ntotal_inactive_file {GIB}",
    "memory/memory.memsw.limit_in_bytes": 6 * GIB,
    "memory/memory.memsw.usage_in_bytes": 4 * GIB,
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/pod/job", VERSION_2), ("4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc", VERSION_1)],
    ids=["version 2", "version 1"],
)
async def test_container_limits_bound_the_report_and_the_threads(
    control_groups, tiny_path, membership, files
):
    control_groups(membership, files)
    report = llamaaddon.probe()
    assert report["memory"] == {"free": 3 * GIB, "total": 4 * GIB}
    assert report["swap"] == {"free": GIB, "total": 2 * GIB}
    assert report["cpu"]["cores"] == report["cpu"]["logical_cores"] == llamaaddon.getMathCores() == 1
    async with AddonModel(tiny_path) as model, llamaaddon.AddonContext(model, contextSize=256) as context:
        assert context.getThreads() == 1


def test_a_group_without_limits_leaves_the_machines_figures(control_groups):
    unlimited = 2**63 - 4096
    files = {"memory/memory.limit_in_bytes": unlimited, "memory/memory.memsw.limit_in_bytes": unlimited}
    control_groups("4:memory:/\n0::/", files | {"memory.max": "max"})
    report = llamaaddon.probe()
    assert report["memory"] == {"free": 60 * GIB, "total": 64 * GIB}
    assert report["swap"] == {"free": 7 * GIB, "total": 8 * GIB}


@pytest.mark.parametrize("layers", [1, 99, -1])
async def test_asking_for_gpu_layers_and_getting_none_warns_with_the_reason(tiny_path, layers):
    reason = "names no GPU" if llamaaddon.getGpuType() else "GGML_CUDA=ON|failed to load|no device"
    with pytest.warns(UserWarning, match=f"all run on the CPU: .*({reason})"):
        async with AddonModel(tiny_path, gpuLayers=layers, devices=["cpu"]) as model:
            assert model.getOffloadedLayers() == 0


@pytest.mark.parametrize("options", [{}, {"gpuLayers": 0}, {"gpuLayers": 9, "vocabOnly": True}])
@pytest.mark.filterwarnings("error::UserWarning")
async def test_not_asking_for_gpu_layers_does_not_warn(tiny_path, options):
    async with AddonModel(tiny_path, options, devices=[]) as model:
        assert model.getOffloadedLayers() == 0


async def test_an_unknown_device_is_named_with_those_that_exist(tiny_path):
    with pytest.raises(BackendError, match=r"no device 'CUDA77', only .*CPU"):
        await AddonModel(tiny_path, devices=["CUDA77"]).init()


def test_the_default_devices_are_each_discrete_card_once_or_else_the_integrated_ones():
    def chosen(*devices):
        given = [dict(zip(("name", "kind", "backend", "id"), row.split(), strict=True)) for row in devices]
        given = [device | {"problem": ""} for device in given]
        return [device["name"] for device in backends.choose_devices(given, None)]

    cards = "CUDA0 gpu cuda 01", "Vulkan0 gpu vulkan 01", "Vulkan1 gpu vulkan 02"
    integrated = "ROCm0 igpu hip 03", "Vulkan2 igpu vulkan 03"
    assert chosen(*cards, *integrated, "CPU cpu cpu 0") == ["CUDA0", "Vulkan1"]
    assert chosen(*integrated, "BLAS accelerator blas 0") == ["ROCm0"]


def test_a_module_that_fails_keeps_the_loaders_message(tmp_path, tiny_path):
    (tmp_path / "libggml-hip.so").write_text("not a library " * 10)
    code = """
        import asyncio, json, sys, llamaaddon
        llamaaddon.loadBackends(sys.argv[1])
        print(json.dumps(llamaaddon.probe()["backends"]["hip"]))
        asyncio.run(llamaaddon.AddonModel(sys.argv[2], gpuLayers=1, devices=[]).init())
    """
    result = run_python(code, tmp_path, tiny_path)
    hip = json.loads(result.stdout)
    assert hip["status"] == "failed to load"
    assert re.search("libggml-hip.so.*(invalid ELF header|not a mach-o|not valid mach-o)", hip["detail"])
    assert llamaaddon.getGpuType() or hip["detail"] in result.stderr


def test_the_server_says_why_it_cannot_listen(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["rpc-server", "--port", str(taken.getsockname()[1])]) == 1
    assert "in use" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--device", "CUDA77"], "no device 'CUDA77'"), (["--threads", "0"], "threads")],
)
def test_the_server_refuses_bad_arguments(arguments, message, tmp_path):
    command = [sys.executable, "-m", "llamaaddon", "rpc-server", "--port", "0", *arguments]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60, cwd=tmp_path)
    assert (result.returncode, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_server_listens_on_loopback_and_stops_on_an_interrupt():
    with Worker() as worker:
        sockets = psutil.Process(worker.process.pid).net_connections()
        assert [tuple(s.laddr) for s in sockets if s.status == "LISTEN"] == [("127.0.0.1", worker.port)]
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(60) == -signal.SIGINT


def test_any_other_address_warns():
    with pytest.warns(UserWarning, match="no authentication"):
        serving._warn_if_exposed("0.0.0.0")
