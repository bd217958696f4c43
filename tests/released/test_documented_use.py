"""What each release's user docs showed still works. `record.py` wrote the folders."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from models.rwkv_checkpoints import random_tensors, write_checkpoint
from released import record
from support import run_python
from test_documentation import ROOT, RUN_PAGE
from test_service_example import CAPITAL, running

from llamaaddon.models import convert_model

RELEASES = sorted(file.parent for file in Path(__file__).parent.glob("*/flags.json"))
RWKV = "rwkv7-world.gguf"  # the name in the RWKV guide
# Each example's arguments, and what it prints.
EXAMPLES = {
    "classify": ([], r"Positive .*wonderful.*\nNegative .*Terrible.*\nUnsure "),
    "generate": ([], r"(?i)red|blue"),
    "gpu_probe": ([], r"CPU would need \d+ MiB"),
    "grammar": ([], r"'coastal': (True|False)}\n'19\d\d'"),
    "rwkv_chat": ([RWKV, "--temperature=0", "--max-tokens=5"], r"Assistant:\s*\S"),
    "rwkv_guidance": ([RWKV, "--prompt=Once", "--temperature=0", "--max-tokens=5"], r"^Once\s*\S"),
    "rwkv_last_word": ([RWKV], r"3 passages, perplexity [\d.]+, accuracy"),
}


def distinct_programs():
    """The releases' programs, each text once. One that is still in the docs is run by the docs' own tests."""
    files = [file for release in RELEASES for file in sorted(release.glob("*/*.py"))]
    by_text, current = {file.read_text("utf-8"): file for file in files}, record.programs(ROOT).values()
    return [file for text, file in by_text.items() if text not in current]


@pytest.mark.slow
@pytest.mark.parametrize("file", distinct_programs(), ids=lambda file: "/".join(file.parts[-3:]))
async def test_a_documented_program_runs(file, tmp_path):
    if file.stem.startswith("rwkv"):
        convert_model(write_checkpoint(tmp_path / "random.pth", random_tensors("7")), tmp_path / RWKV, "f32")
    if file.parent.name == "pages":
        done = run_python(RUN_PAGE, file.read_text("utf-8"), cwd=tmp_path, timeout=600)
        assert done.returncode == 0, done.stderr
    elif file.stem == "service":
        async with running(file) as (web, _):
            assert "Paris" in (await web.post("/chat", json=CAPITAL)).text
            assert (await web.post("/chat", json={"prompt": "word " * 3000})).status_code == 413
    else:
        arguments, expected = EXAMPLES[file.stem]
        command = [sys.executable, file, *arguments]
        done = subprocess.run(command, input=b"Hi\n", capture_output=True, cwd=tmp_path, timeout=600)
        assert done.returncode == 0, done.stderr.decode()
        assert re.search(expected, done.stdout.decode())


@pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
def test_every_command_still_has_its_flags(release):
    for command, flags in json.loads((release / "flags.json").read_text("utf-8")).items():
        assert set(flags) <= set(record.flags(command)), command
