"""Seeded random RWKV checkpoints, written in PyTorch's file format without PyTorch."""

import pickle
import zipfile

import numpy as np

VERSIONS = ("5.2", "6", "7")
LAYERS, WIDTH, HEADS, HEAD_SIZE, HIDDEN, VOCABULARY = 3, 128, 2, 64, 256, 65536
PILE = 50277
# Arguments for `random_tensors`. Most have few tokens, since a test's time goes on those.
VARIANTS = {
    "4": {"version": "4"},
    "4-pile": {"version": "4", "vocabulary": PILE},
    "5.0": {"version": "5.0", "vocabulary": 500},
    "5.1": {"version": "5.1"},
    "7a": {"version": "7a", "vocabulary": 500},
    "5.0-tuned": {"version": "5.0", "vocabulary": 500, "tuned": True},
    "5.2-tuned": {"version": "5.2", "vocabulary": 500, "tuned": True},
    "6-tuned": {"version": "6", "tuned": True},
    "7-tuned": {"version": "7", "vocabulary": 500, "tuned": True},
    "7a-tuned": {"version": "7a", "vocabulary": 500, "tuned": True},
}


def random_tensors(version, seed=0, vocabulary=VOCABULARY, tuned=False):
    """Float32 tensors under the names and shapes of a trained checkpoint, none of them trivial."""
    # RandomState's streams are frozen across NumPy versions, which the recorded results depend on.
    random = np.random.RandomState(seed)
    tensors = {}

    def add(name, shape, low, high):
        tensors[name] = random.uniform(low, high, shape).astype(np.float32)

    def matrix(name, shape, inputs):
        add(name, shape, -((3 / inputs) ** 0.5), (3 / inputs) ** 0.5)

    def norm(name):
        add(f"{name}.weight", WIDTH, 0.7, 1.3)
        add(f"{name}.bias", WIDTH, -0.2, 0.2)

    def low_rank(name, rank):
        matrix(f"{name}1", (WIDTH, rank), WIDTH)
        matrix(f"{name}2", (rank, WIDTH), rank)

    vector = (1, 1, WIDTH)
    matrix("emb.weight", (vocabulary, WIDTH), 1)
    matrix("head.weight", (vocabulary, WIDTH), WIDTH)
    norm("blocks.0.ln0")
    norm("ln_out")
    for layer in range(LAYERS):
        att, ffn = f"blocks.{layer}.att", f"blocks.{layer}.ffn"
        for name in ("ln1", "ln2") if version == "4" else ("ln1", "ln2", "att.ln_x"):
            norm(f"blocks.{layer}.{name}")
        for name in ("receptance", "key", "value", "output"):
            matrix(f"{att}.{name}.weight", (WIDTH, WIDTH), WIDTH)
        matrix(f"{ffn}.key.weight", (HIDDEN, WIDTH), WIDTH)
        matrix(f"{ffn}.value.weight", (WIDTH, HIDDEN), HIDDEN)

        if version == "7a":
            add(f"{ffn}.s0", (1, 1, HIDDEN), 0.5, 1.5)
            matrix(f"{ffn}.s1", (WIDTH, 32), WIDTH)
            matrix(f"{ffn}.s2", (32, HIDDEN), 128)
            matrix(f"{ffn}.s_emb.weight", (vocabulary, 1024), 64)
            matrix(f"{ffn}.s_emb_x.weight", (1024, WIDTH), 64 * WIDTH)
        if version in ("7", "7a"):
            for name in [f"{att}.x_{letter}" for letter in "rwkvag"] + [
                f"{ffn}.x_k",
                f"{att}.k_k",
                f"{att}.k_a",
            ]:
                add(name, vector, 0.1, 0.9)
            for letter, rank in {"w": 32, "a": 24, "v": 16, "g": 48}.items():
                low_rank(f"{att}.{letter}", rank)
            for letter in "wav":
                add(f"{att}.{letter}0", vector, -2, 1)
            add(f"{att}.r_k", (HEADS, HEAD_SIZE), -0.3, 0.3)
            continue

        if is_gated := version not in ("4", "5.0"):
            matrix(f"{att}.gate.weight", (WIDTH, WIDTH), WIDTH)
        matrix(f"{ffn}.receptance.weight", (WIDTH, WIDTH), WIDTH)
        shape = {"4": WIDTH, "5.0": HEADS, "5.1": HEADS}.get(version, (HEADS, HEAD_SIZE))
        add(f"{att}.time_faaaa" if is_gated else f"{att}.time_first", shape, -1, 1)
        add(f"{att}.time_decay", vector if version == "6" else shape, -4, 0)
        mix, letters = ("time_maa", "xwkvrg") if version == "6" else ("time_mix", "kvr" + "g" * is_gated)
        for name in [f"{att}.{mix}_{letter}" for letter in letters] + [f"{ffn}.{mix}_k", f"{ffn}.{mix}_r"]:
            add(name, vector, 0.1, 0.9)
        if version == "6":
            matrix(f"{att}.time_maa_w1", (WIDTH, 5 * 16), WIDTH)
            matrix(f"{att}.time_maa_w2", (5, 16, WIDTH), 256)
            low_rank(f"{att}.time_decay_w", 24)
    return tensors | tuned_tensors() if tuned else tensors


def tuned_tensors():
    """What state tuning saves."""
    matrices = (
        np.random.RandomState(1).uniform(-1, 1, (LAYERS, HEADS, HEAD_SIZE, HEAD_SIZE)).astype(np.float32)
    )
    return {f"blocks.{layer}.att.time_state": matrices[layer] for layer in range(LAYERS)}


def write_checkpoint(path, tensors, bfloat16=False):
    """Save float32 arrays as `torch.save` would. An array in Fortran order keeps its strides."""

    def plain(value):
        return pickle.dumps(value, protocol=2)[2:-1]

    def name(module, attribute):
        return pickle.GLOBAL + f"{module}\n{attribute}\n".encode()

    def sequence(*items):
        return pickle.MARK + b"".join(items) + pickle.TUPLE

    empty = name("collections", "OrderedDict") + sequence() + pickle.REDUCE
    storage_class = name("torch", "BFloat16Storage" if bfloat16 else "FloatStorage")
    description = pickle.PROTO + b"\x02" + empty
    with zipfile.ZipFile(path, "w") as archive:
        for index, (key, values) in enumerate(tensors.items()):
            stored = values.ravel("K")
            archive.writestr(
                f"archive/data/{index}", (stored.view("<u2")[1::2] if bfloat16 else stored).tobytes()
            )
            storage = sequence(
                plain("storage"), storage_class, plain(str(index)), plain("cpu"), plain(values.size)
            )
            layout = map(plain, (0, values.shape, tuple(stride // 4 for stride in values.strides), False))
            arguments = sequence(storage + pickle.BINPERSID, *layout, empty)
            tensor = name("torch._utils", "_rebuild_tensor_v2") + arguments + pickle.REDUCE
            description += plain(key) + tensor + pickle.SETITEM
        archive.writestr("archive/data.pkl", description + pickle.STOP)
        archive.writestr("archive/version", "3\n")
    return path
