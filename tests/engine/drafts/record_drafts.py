"""Records the drafts of llama.cpp's own driver. The argument is a folder with its shared libraries.

Run it with `PYTHONPATH=tests`, after a change to the models of `headed.py`.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path

from headed import PROMPT_LENGTH, RECORD, TEXT, write_all
from pinned_source import pinned_source

with tempfile.TemporaryDirectory() as folder:
    libraries, program = sys.argv[1], Path(folder, "record")
    headers = [f"-I{pinned_source() / name}" for name in ("include", "ggml/include", "common", "vendor")]
    linked = [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-lllama-common", "-lllama"]
    source = Path(__file__).with_suffix(".cpp")
    subprocess.run(["c++", "-std=c++17", *headers, source, "-o", program, *linked], check=True)
    record = {}
    for name, (model, head) in write_all(Path(folder)).items():
        command = [program, model, head or model, *map(str, [PROMPT_LENGTH, *TEXT])]
        lines = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()
        record[name] = [[*map(int, line.split())] for line in lines]
RECORD.write_text(json.dumps(record, separators=(",", ":")) + "\n")
