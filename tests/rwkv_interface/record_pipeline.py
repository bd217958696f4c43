"""Record pipeline-results.json from the `rwkv` package, so that the tests need no PyTorch.

Run it in an environment that has numpy, torch and rwkv:
PYTHONPATH=tests python tests/rwkv_interface/record_pipeline.py
"""

import json
import os
import subprocess
import sys
import tempfile
from importlib.metadata import version as package_version
from pathlib import Path

import numpy as np
from models.rwkv_checkpoints import VERSIONS, random_tensors, write_checkpoint

RESULTS = Path(__file__).with_name("pipeline-results.json")
PROMPT = "User: What is 12 + 13?\n\nAssistant:"
SAMPLING = [
    {},
    {"temperature": 0},
    {"temperature": 0.5, "top_p": 0.95},
    {"temperature": 2.0, "top_p": 0.6, "top_k": 5},
    {"top_p": 0.9, "top_k": 3},
    {"top_p": 0},
]
# Among a few tokens the penalties decide every step. The digits and the space have no frequency penalty.
FEW_TOKENS = ["12", "13", " ", " cat", " dog", "!"]
GENERATION = [
    {"temperature": 0, "alpha_frequency": 0, "alpha_presence": 0},
    {"temperature": 0, "alpha_frequency": 1.0, "alpha_presence": 0.5, "alpha_decay": 0.8},
    {"temperature": 0, "alpha_frequency": 1.0, "alpha_presence": 0, "alpha_decay": 1, "chunk_len": 3},
    {"temperature": 1.3, "top_p": 0.9},
]


def state_probes(state):
    """A few values of each array. Those of a matrix are off its diagonal, to show its orientation."""
    return [[round(float(value), 5) for value in np.asarray(array).ravel()[[1, 70, -2]]] for array in state]


def draws(pipeline, settings, tensor=np.asarray):
    rows = np.random.RandomState(1).normal(0, 2, (20, 50)).astype(np.float32)
    np.random.seed(2)
    return [pipeline.sample_logits(tensor(row), **settings) for row in rows]


def generated(pipeline, arguments_class, settings):
    allowed = {pipeline.encode(text)[0] for text in FEW_TOKENS}
    banned = [token for token in range(65536) if token not in allowed]
    np.random.seed(3)
    return pipeline.generate(PROMPT, 24, arguments_class(token_ban=banned, **settings))


def record(version):
    import torch
    from rwkv.model import RWKV
    from rwkv.utils import PIPELINE, PIPELINE_ARGS

    with tempfile.TemporaryDirectory() as folder:
        path = write_checkpoint(Path(folder, "random.pth"), random_tensors(version))
        model = RWKV(str(path.with_suffix("")), "cpu fp32")
    pipeline = PIPELINE(model, "rwkv_vocab_v20230424")
    results = {"state": state_probes(model.forward(pipeline.encode(PROMPT), None)[1])}
    if version == "7":
        results["draws"] = [draws(pipeline, settings, torch.tensor) for settings in SAMPLING]
        results["texts"] = [generated(pipeline, PIPELINE_ARGS, settings) for settings in GENERATION]
    return results


def main():
    if len(sys.argv) > 1:
        print(json.dumps(record(sys.argv[1])))
        return
    results = {"source": f"rwkv {package_version('rwkv')}, torch {package_version('torch')}, cpu fp32"}
    for version in VERSIONS:
        # The package picks its model class when it is imported, so each version gets a process.
        environment = os.environ | {"RWKV_V7_ON": str(int(version == "7")), "RWKV_JIT_ON": "0"}
        output = subprocess.check_output([sys.executable, __file__, version], env=environment, text=True)
        results[version] = json.loads(output.splitlines()[-1])
    lines = ",\n".join(f" {json.dumps(key)}: {json.dumps(value)}" for key, value in results.items())
    RESULTS.write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    main()
