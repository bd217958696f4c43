"""Which flags an install chooses, on machines whose platform, `nvcc` and `nvidia-smi` are stand-ins."""

import shlex
import subprocess
from pathlib import Path

import cmake
import pytest

RECIPE = Path(__file__).parents[2] / "vendor/llama.cpp/build.cmake"
NVCC = "printf 'compute_75\\ncompute_86\\ncompute_90\\ncompute_120\\n'"
TWO_KINDS = "printf '9.0\\n8.6\\n9.0\\n'"
NO_DRIVER = "echo 'NVIDIA-SMI has failed: driver 1.5'; exit 9"


@pytest.fixture
def configure(tmp_path):
    """Gives the lines that name the cached build, and CMake's warnings."""

    def run(smi, *defines, **environment):
        for name, body in {"nvcc": NVCC, "nvidia-smi": smi}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
            (tmp_path / name).chmod(0o755)
        script = tmp_path / "show.cmake"
        script.write_text(
            f'cmake_minimum_required(VERSION 3.21)\ninclude("{RECIPE}")\nllamaaddon_llama_flags(flags)\n'
            'llamaaddon_build_inputs(inputs "${flags}")\nmessage(STATUS "${inputs}")\n'
            'llamaaddon_write_requirements(requirements.txt "${flags}")\n'
        )
        command = [Path(cmake.CMAKE_BIN_DIR, "cmake"), *(f"-D{define}" for define in defines), "-P", script]
        environment |= {"PATH": tmp_path, "CUDA_HOME": tmp_path}
        shown = subprocess.run(command, env=environment, cwd=tmp_path, capture_output=True, text=True)
        assert shown.returncode == 0, shown.stderr
        return shown.stdout.replace("<semicolon>", ";").splitlines(), " ".join(shown.stderr.split())

    return run


@pytest.fixture
def chosen(configure):
    def run(*arguments, **environment):
        inputs, _ = configure(*arguments, **environment)
        flags = dict(line.split("=", 1) for line in inputs if "=" in line)
        return tuple(map(flags.get, ("GGML_CUDA", "CMAKE_CUDA_COMPILER", "CMAKE_CUDA_ARCHITECTURES")))

    return run


@pytest.mark.parametrize("defines", [[], ["GGML_CUDA=ON"]])
def test_a_toolkit_and_a_driver_give_a_build_for_the_cards_that_are_there(chosen, tmp_path, defines):
    assert chosen(TWO_KINDS, *defines) == ("ON", f"{tmp_path}/nvcc", "86;90")


def test_without_a_driver_cuda_is_built_only_when_asked_for(chosen, tmp_path):
    assert chosen(NO_DRIVER) == (None, None, None)
    assert chosen(NO_DRIVER, "GGML_CUDA=ON") == ("ON", f"{tmp_path}/nvcc", None)


@pytest.mark.parametrize("define", ["GGML_CUDA=OFF", "GGML_VULKAN=ON", "LLAMAADDON_PORTABLE=ON"])
def test_another_choice_leaves_cuda_out(chosen, define):
    assert chosen(TWO_KINDS, define) in ((None, None, None), ("OFF", None, None))


@pytest.mark.parametrize(
    "smi", ["printf '6.1\\n9.0\\n'", "echo 12.1", "printf '1.2\\n9.0\\n'", 'test "$1" = -L']
)
def test_cards_that_the_toolkit_or_the_driver_cannot_name_get_llama_cpps_list(chosen, tmp_path, smi):
    assert chosen(smi) == ("ON", f"{tmp_path}/nvcc", None)


def test_a_toolkit_too_new_for_every_card_is_used_only_when_asked_for(chosen, configure, tmp_path):
    old = "printf '6.1\\n5.2\\n'"
    assert chosen(old) == (None, None, None)
    assert "no longer compiles for this machine's GPUs" in configure(old)[1]
    assert chosen(old, "GGML_CUDA=ON") == ("ON", f"{tmp_path}/nvcc", None)


@pytest.mark.parametrize("defines", [[], ["GGML_CUDA=ON"]])
def test_the_environment_can_name_the_toolkit(chosen, tmp_path, defines):
    nvcc = tmp_path / "other/bin/nvcc"
    nvcc.parent.mkdir(parents=True)
    nvcc.symlink_to(tmp_path / "nvcc")
    assert chosen(TWO_KINDS, *defines, CUDAToolkit_ROOT=tmp_path / "other")[1] == str(nvcc)


@pytest.mark.parametrize(
    ("backend", "name"),
    [
        *(("CUDA", name) for name in ("CUDACXX", "CUDAHOSTCXX", "CUDAFLAGS", "CUDAToolkit_ROOT")),
        *(("HIP", name) for name in ("HIPCXX", "HIPFLAGS", "HIP_PATH", "ROCM_PATH")),
        ("VULKAN", "VULKAN_SDK"),
    ],
)
def test_a_gpu_toolkits_variables_name_its_own_cached_build_and_no_other(configure, backend, name):
    def inputs(value, *defines):
        return configure(NO_DRIVER, *defines, **{name: value})[0]

    assert inputs("one", f"GGML_{backend}=ON") != inputs("two", f"GGML_{backend}=ON")
    assert inputs("one") == inputs("two")


def test_the_users_compiler_and_architectures_win(chosen, tmp_path):
    given = "CMAKE_CUDA_COMPILER=/opt/nvcc", "CMAKE_CUDA_ARCHITECTURES=75;80"
    assert chosen(TWO_KINDS, *given) == ("ON", "/opt/nvcc", "75;80")
    assert chosen(TWO_KINDS, CUDACXX=f"{tmp_path}/nvcc -std=c++17") == ("ON", None, "86;90")


def test_a_portable_cuda_build_is_not_tied_to_this_machines_cards(chosen):
    assert chosen(TWO_KINDS, "GGML_CUDA=ON", "LLAMAADDON_PORTABLE=ON")[::2] == ("ON", None)


def test_pip_gets_each_value_as_it_was_given(configure, tmp_path):
    given = {"CMAKE_CUDA_COMPILER": r"C:\Users\José O'Neill\nvcc.exe", "CMAKE_CUDA_ARCHITECTURES": "75;80"}
    configure(NO_DRIVER, *map("=".join, given.items()))
    words = shlex.split((tmp_path / "requirements.txt").read_text("utf-8"))  # as pip does on every platform
    assert {f"--config-settings=cmake.define.{name}={value}" for name, value in given.items()} <= set(words)


def test_a_cross_build_is_named_by_its_toolchain_and_not_tuned_to_this_cpu(configure, tmp_path):
    def inputs(toolchain):
        (tmp_path / "arm.cmake").write_text(toolchain)
        return configure(NO_DRIVER, "CMAKE_CROSSCOMPILING=ON", f"CMAKE_TOOLCHAIN_FILE={tmp_path}/arm.cmake")[
            0
        ]

    assert {"GGML_NATIVE=OFF", f"CMAKE_TOOLCHAIN_FILE={tmp_path}/arm.cmake"} <= set(inputs("one"))
    assert inputs("one") != inputs("two")


def test_msvc_finds_its_cached_build_from_another_build_folder(configure, tmp_path):
    (compiler := tmp_path / "cl").write_text('#!/bin/sh\necho "#line 1 $$"\n')  # never the same twice
    compiler.chmod(0o755)
    defines = "MSVC=ON", f"CMAKE_C_COMPILER={compiler}"
    assert configure(NO_DRIVER, *defines) == configure(NO_DRIVER, *defines)
