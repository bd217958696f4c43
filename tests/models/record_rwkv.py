"""Record tests/data/rwkv-results.json from the `rwkv` package, so that the tests need no PyTorch.

Run it in an environment that has numpy, torch and rwkv:  python tests/models/record_rwkv.py
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version as package_version
from pathlib import Path

from rwkv_checkpoints import VERSIONS, random_tensors, write_checkpoint

TOKENS = [33155, 45, 40213, 34, 261, 0, 11, 65529, 1, 256, 6699, 51128, 4706, 44312, 4600, 47]
PROBES = [0, 11, 261, 1000, 20000, 40000, 65529, 65535]


def record(version):
    """At each position, the likeliest token, then the log-probabilities of it and of `PROBES`."""
    import torch
    from rwkv.model import RWKV

    with tempfile.TemporaryDirectory() as folder:
        path = write_checkpoint(Path(folder, "random.pth"), random_tensors(version))
        logits, _ = RWKV(str(path.with_suffix("")), "cpu fp32").forward(TOKENS, None, full_output=True)
    rows = torch.log_softmax(logits, dim=-1)
    best = rows.argmax(dim=-1).tolist()
    picked = [
        [round(float(row[token]), 5) for token in (top, *PROBES)] for top, row in zip(best, rows, strict=True)
    ]
    return {"best": best, "logprobs": picked}


def main():
    if len(sys.argv) > 1:
        print(json.dumps(record(sys.argv[1])))
        return
    results = {
        "source": f"rwkv {package_version('rwkv')}, torch {package_version('torch')}, cpu fp32",
        "tokens": TOKENS,
        "probes": PROBES,
    }
    for version in VERSIONS:
        # The package picks its model class when it is imported, so each version gets a process.
        environment = os.environ | {"RWKV_V7_ON": str(int(version == "7")), "RWKV_JIT_ON": "0"}
        output = subprocess.check_output([sys.executable, __file__, version], env=environment, text=True)
        results[version] = json.loads(output.splitlines()[-1])
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    (Path(__file__).parents[1] / "data/rwkv-results.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
