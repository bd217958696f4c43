"""Where each subject comes from: installing the peers, compiling the bare loop, and the commands to run."""

import functools
import hashlib
import importlib.util
import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from llamaaddon._host.files import replacing
from llamaaddon.models import cache
from tests.pinned_source import pinned_source

ROOT = Path(__file__).parents[1]
_SUBJECTS = ROOT / "benchmarks/subjects"

OURS, BARE, MTMD = "llamaaddon", "bare loop", "mtmd"
OUR_SERVER, LLAMA_SERVER, LLAMA_STREAMING = "llamaaddon serve", "llama-server", "llama-server, streaming"
PYTHON, XLLAMACPP, ONNX = "llama-cpp-python", "xllamacpp", "onnxruntime"
FORK, LLAMA_ON_GPU = "ik_llama.cpp", "llama-server, on a GPU"
BINDINGS = (XLLAMACPP, PYTHON)
PEERS = (LLAMA_SERVER, *BINDINGS, FORK)

_REQUIREMENTS = {
    LLAMA_SERVER: ["cmake", "ninja"],
    XLLAMACPP: ["xllamacpp==2026.10.11549"],
    PYTHON: ["llama-cpp-python==0.3.38"],
    ONNX: ["onnxruntime==1.32.0", "tokenizers<1"],
}


class BenchmarkError(Exception):
    """Something that the user can put right, or a subject that failed."""


def work_folder() -> Path:
    """Where the peers, the compiled loop and the runs are kept. Anything in it may be deleted."""
    folder = cache.directory().parent / "benchmarks"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


@dataclass(frozen=True)
class Environments:
    peers: Path
    use_peers: bool = True
    fork_server: Path | None = None
    gpu_server: Path | None = None

    def has(self, subject: str) -> bool:
        if subject in (FORK, LLAMA_ON_GPU):
            return (self.fork_server if subject == FORK else self.gpu_server) is not None
        if subject in (LLAMA_SERVER, LLAMA_STREAMING):
            return self.use_peers and self._llama_server.exists()
        if subject not in _REQUIREMENTS:
            return True
        package = f"lib/*/site-packages/{subject.replace('-', '_')}-*.dist-info"
        return self.use_peers and any((self.peers / subject).glob(package))

    def command(self, subject: str) -> list[str | Path]:
        if subject == BARE:
            return [_compile_bare_loop(), _libraries()]
        clients: list[str | Path] = [sys.executable, _SUBJECTS / "any_server.py"]
        server: list[str | Path] = [sys.executable, _SUBJECTS / "peer_llama_server.py"]
        commands: dict[str, list[str | Path]] = {
            OUR_SERVER: clients,
            LLAMA_SERVER: [*server, self._llama_server],
            LLAMA_STREAMING: [*clients, *server, self._llama_server],
            LLAMA_ON_GPU: [*clients, *server, self.gpu_server or ""],
            OURS: [sys.executable, _SUBJECTS / "ours_engine.py"],
            MTMD: [sys.executable, _SUBJECTS / "bare_mtmd.py"],
            PYTHON: [self._python(PYTHON), _SUBJECTS / "peer_llama_cpp_python.py"],
            XLLAMACPP: [self._python(XLLAMACPP), _SUBJECTS / "peer_xllamacpp.py"],
            FORK: [*server, self.fork_server or ""],
            ONNX: [self._python(ONNX), _SUBJECTS / "peer_onnxruntime.py"],
        }
        return commands[subject]

    def install_peers(self, peers: Iterable[str] = _REQUIREMENTS) -> None:
        """Install those that are missing. llama-server and llama-cpp-python each compile for minutes."""
        for peer in peers:
            folder, requirements = self.peers / peer, _REQUIREMENTS[peer]
            if self.has(peer):
                print(f"{peer} is installed in {folder}")
                continue
            _run(sys.executable, "-m", "venv", folder)
            _run(self._python(peer), "-m", "pip", "install", *requirements, CMAKE_ARGS="-DLLAVA_BUILD=OFF")
            if peer == LLAMA_SERVER:
                self._build_llama_server(folder)

    @property
    def _llama_server(self) -> Path:
        return self.peers / LLAMA_SERVER / "build/bin/llama-server"

    @staticmethod
    def _build_llama_server(folder: Path) -> None:
        """From the pinned source as it comes, for this CPU. Its web page would be a download."""
        path, build = f"{folder / 'bin'}{os.pathsep}{os.environ['PATH']}", folder / "build"
        flags = ["-DCMAKE_BUILD_TYPE=Release", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_USE_PREBUILT_UI=OFF"]
        _run(folder / "bin/cmake", "-S", pinned_source(), "-B", build, "-G", "Ninja", *flags, PATH=path)
        _run(folder / "bin/cmake", "--build", build, "--target", "llama-server", PATH=path)

    def _python(self, peer: str) -> Path:
        return self.peers / peer / "bin/python"


def _run(*command: str | Path, **environment: str) -> None:
    if shutil.which(command[0]) is None:
        raise BenchmarkError(f"this needs {command[0]}, which is not on the PATH")
    if subprocess.run(command, env=os.environ | environment).returncode:
        raise BenchmarkError(f"this command failed: {' '.join(map(str, command))}")


def _libraries() -> Path:
    extension = importlib.util.find_spec("llamaaddon._addon")
    assert extension is not None and extension.origin is not None
    return Path(extension.origin).with_name("lib")


def _headers() -> Path:
    """Those of the user's own llama.cpp, or of any cached build of the pinned version."""
    if prefix := os.environ.get("LLAMAADDON_LLAMA_PREFIX"):
        return Path(prefix, "include")
    pin = (ROOT / "vendor/llama.cpp/pin.cmake").read_text("utf-8")
    for inputs in sorted(cache.directory().parent.glob("llama.cpp/*/build-inputs.txt")):
        if inputs.read_text("utf-8").split()[1] in pin:
            return inputs.with_name("include")
    raise BenchmarkError(
        "the bare loop needs llama.cpp's headers: install llamaaddon from this checkout, "
        "or set LLAMAADDON_LLAMA_PREFIX to the llama.cpp that it was built with"
    )


@functools.cache
def _compile_bare_loop() -> Path:
    """Link the loop to the very libraries that the installed extension uses."""
    source, folder, headers = _SUBJECTS / "bare.cpp", _libraries(), _headers()
    libraries = [file for name in ("llama", "ggml", "ggml-base") for file in folder.glob(f"lib{name}.*")]
    inputs = source.read_bytes() + (headers / "llama.h").read_bytes() + str(libraries).encode()
    program = work_folder() / f"bare-{hashlib.sha256(inputs).hexdigest()[:12]}"
    if not program.exists():
        flags = ["-std=c++17", "-O2", f"-I{headers}", f"-Wl,-rpath,{folder}"]
        if sys.platform == "linux":
            flags.append("-Wl,--disable-new-dtags")  # so that the libraries find each other there too
        with replacing(program) as partial:
            _run(os.environ.get("CXX", "c++"), *flags, source, *libraries, "-o", partial)
    return program
