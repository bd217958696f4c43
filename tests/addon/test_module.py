"""The module's functions, and importing it."""

import ctypes
import json
import logging
import os
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import gguf
import psutil
import pytest
from support import run_python
from tiny_swa import write_swa_model

import llamaaddon
from llamaaddon import AddonModel

LIBRARIES = Path(llamaaddon._addon.__file__).parent / "lib"
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc, or relies on ELF")


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_swa_model(tmp_path_factory.mktemp("module") / "tiny.gguf")


@pytest.fixture
def log():
    entries = []
    llamaaddon.setLogger(lambda level, text: entries.append((level, text)))
    yield entries
    llamaaddon.setLoggerLogLevel(5)
    llamaaddon.setLoggerLogLevelOverride(None)
    llamaaddon.setLogger(None)


async def load(path):
    async with AddonModel(path):
        pass


def proc(file, key):
    [line] = [line for line in Path("/proc", file).read_text().splitlines() if line.startswith(f"{key}:")]
    return int(line.split()[1]) * 1024


def test_importing_prints_nothing_and_loads_no_heavy_library():
    code = """
        import sys, llamaaddon
        heavy = "numpy gguf huggingface_hub jinja2 llguidance rich psutil filelock pydantic torch".split()
        sys.exit(" ".join(name for name in heavy if name in sys.modules) or 0)
    """
    result = run_python(code)
    assert (result.returncode, result.stdout, result.stderr) == (0, "", "")


def test_importing_the_unbuilt_folder_says_what_to_do():
    checkout = Path(__file__).parents[2]
    # -S leaves out site-packages, and with it the built extension.
    command = [sys.executable, "-B", "-E", "-S", "-c", "import llamaaddon"]
    result = subprocess.run(command, cwd=checkout, capture_output=True, text=True, timeout=60)
    assert result.stderr.splitlines()[-1].startswith("ImportError: llamaaddon was imported from")
    assert "pip install ." in result.stderr


def test_the_life_cycle_in_a_new_process(path):
    code = """
        import asyncio, sys, llamaaddon

        async def main():
            print(llamaaddon.markLoaded(), llamaaddon.markLoaded(), llamaaddon.markLoaded())
            await llamaaddon.dispose()
            for _ in range(2):
                await llamaaddon.init()
                await llamaaddon.init()
                model = llamaaddon.AddonModel(sys.argv[1])
                context = llamaaddon.AddonContext(model, contextSize=256)
                print(await model.init(), await context.init())
                await llamaaddon.dispose()
                for getter in model.getVocabularySize, context.getContextSize:
                    try:
                        getter()
                    except llamaaddon.DisposedError:
                        print("disposed")

        asyncio.run(main())
    """
    result = run_python(code, path)
    assert result.stdout.split() == ["False", "True", "True", *["True", "True", "disposed", "disposed"] * 2]
    assert result.stderr == ""


def test_loading_back_ends_again_adds_nothing(tmp_path):
    def state():
        report = llamaaddon.probe()
        # A module that fails is tried again, and its message then names the latest folder.
        backends = str(report["backends"]).replace(str(tmp_path), str(LIBRARIES))
        return llamaaddon.systemInfo(), backends, [device["name"] for device in report["devices"]]

    before = state()
    for library in LIBRARIES.glob("libggml-*"):
        (tmp_path / f"{library.name.split('.')[0]}.so").symlink_to(library)
    for folder in (None, "", LIBRARIES, tmp_path, str(tmp_path)):
        llamaaddon.loadBackends(folder)
    assert state() == before


@pytest.mark.parametrize(
    ("folder", "error"), [("absent", FileNotFoundError), (__file__, NotADirectoryError), (7, TypeError)]
)
def test_loading_back_ends_needs_a_folder(folder, error):
    with pytest.raises(error):
        llamaaddon.loadBackends(folder)


@pytest.mark.skipif(not (LIBRARIES / "libggml-rpc.so").exists(), reason="this build has no modules")
def test_a_module_is_loaded_from_another_folder(tmp_path):
    package = tmp_path / "llamaaddon"
    shutil.copytree(Path(llamaaddon.__file__).parent, package, ignore=shutil.ignore_patterns("lib"))
    shutil.copy(llamaaddon._addon.__file__, package)
    shutil.copytree(LIBRARIES, package / "lib", ignore=shutil.ignore_patterns("*-rpc.so", "*-cuda.so"))
    if (grafted := LIBRARIES.parent.with_suffix(".libs")).exists():
        shutil.copytree(grafted, tmp_path / grafted.name)
    code = """
        import sys, llamaaddon
        print(llamaaddon._core.devices.statuses()["rpc"]["status"])
        llamaaddon.loadBackends(sys.argv[1])
        print(llamaaddon._core.devices.statuses()["rpc"]["status"])
    """
    command = [sys.executable, "-S", "-c", textwrap.dedent(code), LIBRARIES]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert result.stdout.splitlines() == ["not built in", "ready"], result.stderr


@linux_only
def test_system_info_shows_the_vector_instructions_of_this_cpu():
    flags = Path("/proc/cpuinfo").read_text().split()
    info = llamaaddon.systemInfo()
    assert "CPU : " in info
    assert ("AVX2 = 1" in info, "NEON = 1" in info) == ("avx2" in flags, "asimd" in flags)


def test_capabilities():
    assert llamaaddon.getSupportsGpuOffloading() is True  # the RPC back end is always built
    assert llamaaddon.getSupportsMmap() is True
    assert llamaaddon.getSupportsMlock() is True


def test_gpu_queries_without_a_gpu():
    code = """
        import json, llamaaddon as l
        print(json.dumps([l.getGpuType(), l.getGpuSupportsMmap(), l.getGpuVramInfo(), l.getGpuDeviceInfo()]))
    """
    if llamaaddon.getGpuType() == "metal":
        pytest.skip("Metal's device cannot be hidden")
    hidden = {"CUDA_VISIBLE_DEVICES": "", "HIP_VISIBLE_DEVICES": "-1", "GGML_VK_VISIBLE_DEVICES": ""}
    answers = json.loads(run_python(code, env=os.environ | hidden).stdout)
    assert answers == [False, True, {"total": 0, "used": 0, "unifiedSize": 0}, {"deviceNames": []}]


def test_only_a_vulkan_build_without_a_device_is_unsupported():
    if (
        list(LIBRARIES.glob("*ggml-vulkan*"))
        and llamaaddon.probe()["backends"]["vulkan"]["status"] != "ready"
    ):
        with pytest.raises(llamaaddon.BackendError, match="Vulkan"):
            llamaaddon.ensureGpuDeviceIsSupported()
    else:
        assert llamaaddon.ensureGpuDeviceIsSupported() is None


@linux_only
def test_math_cores_follow_the_affinity_mask():
    assert 1 <= llamaaddon.getMathCores() <= psutil.cpu_count(logical=False)
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert llamaaddon.getMathCores() == 1
    finally:
        os.sched_setaffinity(0, allowed)


@linux_only
def test_memory_info_is_the_virtual_size_of_this_process():
    for query in llamaaddon.getProcessMemoryInfo, llamaaddon.getMemoryInfo:
        assert query() == {"total": pytest.approx(proc("self/status", "VmSize"), rel=0.02)}


def test_a_variable_reaches_the_c_library_and_python(monkeypatch):
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    monkeypatch.setenv("LLAMAADDON_TRIED", "0")
    for arguments, expected in [
        (["1", False], "0"),
        (["2"], "2"),
        ([""], None),
        (["3", False], "3"),
        ([], None),
    ]:
        assert llamaaddon.setEnv("LLAMAADDON_TRIED", *arguments)
        assert os.environ.get("LLAMAADDON_TRIED") == expected
        assert getenv(b"LLAMAADDON_TRIED") == (expected and expected.encode())
    assert not llamaaddon.setEnv("LLAMAADDON_TRIED", "a\0b")


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("setEnv", ["A", 1]),
        ("setEnv", [None]),
        ("setEnv", ["A", "1", "yes"]),
        ("getGgmlType", [1.0]),
        ("getIsArchSupported", [None]),
        ("getIsArchHybrid", [b"llama"]),
        ("setLoggerLogLevelOverride", ["2"]),
    ],
)
def test_a_query_with_an_argument_of_the_wrong_type(name, arguments):
    with pytest.raises(TypeError, match="must be"):
        getattr(llamaaddon, name)(*arguments)


@linux_only
def test_swap_info_is_within_the_kernels():
    swap = llamaaddon.getSwapInfo()
    assert 0 <= swap["free"] <= swap["total"] == swap["maxSize"] <= proc("meminfo", "SwapTotal")


def test_type_sizes_match_the_gguf_library():
    for name in ["F32", "F16", "BF16", "Q4_0", "Q8_0", "Q4_K", "Q6_K", "IQ2_XXS", "I64", "MXFP4"]:
        kind = gguf.GGMLQuantizationType[name]
        sizes = llamaaddon.getBlockSizeForGgmlType(kind), llamaaddon.getTypeSizeForGgmlType(kind)
        assert sizes == gguf.GGML_QUANT_SIZES[kind]


@pytest.mark.parametrize("getter", [llamaaddon.getBlockSizeForGgmlType, llamaaddon.getTypeSizeForGgmlType])
def test_type_sizes_of_ids_that_are_not_types(getter):
    assert [getter(kind) for kind in (4, -1, 1000, 2**70)] == [0, None, None, None]
    with pytest.raises(TypeError, match="ggmlType"):
        getter("F16")


def test_graph_overhead_grows_with_nodes_and_gradients():
    overhead = llamaaddon.getGgmlGraphOverheadCustom
    pointers = 2 * 8 * 1024  # a list of nodes and a list of leaves
    assert pointers < overhead(1024, False) < overhead(1024, True) < overhead(4096, True)
    with pytest.raises(ValueError, match="size"):
        overhead(-1, False)
    with pytest.raises(TypeError, match="grads"):
        overhead(1, "no")


def test_constants():
    assert llamaaddon.getConsts() == {
        "ggmlMaxDims": 4,
        "ggmlTypeF16Size": 2,
        "ggmlTypeF32Size": 4,
        "ggmlTensorOverhead": 368,
        "llamaPosSize": 4,
        "llamaSeqIdSize": 4,
    }


@linux_only
def test_numa_is_set_up_once():
    code = """
        import llamaaddon
        llamaaddon.setNuma()
        llamaaddon.setNuma(False)
        for strategy in "distribute", "isolate", "numactl", "mirror":
            llamaaddon.setNuma(strategy)
    """
    result = run_python(code)
    assert result.returncode == 0
    # llama.cpp gives up quietly where the kernel shows no nodes.
    repeats = 3 if Path("/sys/devices/system/node/node0").exists() else 0
    assert result.stderr.count("NUMA already initialized") == repeats


@pytest.mark.parametrize("strategy", [True, 0, "spread", ["isolate"]])
def test_an_unknown_numa_strategy_is_refused(strategy):
    with pytest.raises(ValueError, match="distribute"):
        llamaaddon.setNuma(strategy)


async def test_the_log_goes_to_logging_one_line_a_record(path, caplog, capfd):
    with caplog.at_level(logging.INFO, "llamaaddon"):
        await load(path)
    assert any(str(path) in message for message in caplog.messages)
    assert not any("\n" in message for message in caplog.messages)
    assert capfd.readouterr() == ("", "")


async def test_a_logger_takes_its_place_and_gets_the_levels_asked_for(path, log, caplog):
    async def levels():
        log.clear()
        await load(path)
        return {level for level, _ in log}

    with caplog.at_level(logging.DEBUG, "llamaaddon"):
        assert max(await levels()) == 4
        llamaaddon.setLoggerLogLevel(6)
        assert {4, 6} <= await levels()
        llamaaddon.setLoggerLogLevelOverride(4)
        assert max(await levels()) == 4
        llamaaddon.setLoggerLogLevelOverride(None)
        assert 6 in await levels()
        llamaaddon.setLoggerLogLevelOverride(6)  # it only ever holds back
        llamaaddon.setLoggerLogLevel(0)
        assert await levels() == set()
    assert caplog.messages == []


async def test_a_logger_that_raises_fails_no_call(path, log, monkeypatch):
    reported = []
    monkeypatch.setattr(sys, "unraisablehook", lambda failure: reported.append(failure.exc_type))
    monkeypatch.setattr(sys, "excepthook", lambda *_: None)
    llamaaddon.setLogger(lambda level, text: 1 / 0)
    await load(path)
    assert set(reported) == {ZeroDivisionError}


def test_bad_logger_arguments():
    with pytest.raises(TypeError, match="callable"):
        llamaaddon.setLogger("stderr")
    with pytest.raises(ValueError, match="between 0 and 6"):
        llamaaddon.setLoggerLogLevel(7)
