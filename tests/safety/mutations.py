"""Seeded damage to bytes, JSON values, pickles and zip archives."""

import copy
import io
import pickle
import pickletools
import zipfile

NUMBERS = [
    0,
    1,
    2,
    3,
    -1,
    7,
    64,
    255,
    256,
    65536,
    2**20,
    2**27,
    2**31 - 1,
    2**31,
    2**32 - 1,
    2**40,
    2**63,
    2**70,
]
VALUES = [
    None,
    True,
    False,
    0.5,
    1e308,
    float("nan"),
    "",
    "F16",
    "a\0",
    "\ud800",
    "x" * 300,
    [],
    {},
    [[]],
    [0],
]


def damaged(data, random, within=None):
    """One to three changes, in the first `within` bytes or anywhere."""
    data = bytearray(data)
    for _ in range(random.choice([1, 1, 2, 3])):
        at, size = random.randrange(min(within or len(data), len(data)) or 1), random.choice([1, 2, 4, 4, 8])
        kind = random.randrange(8)
        if kind < 3:
            at -= at % 4 * (kind > 0)
            data[at : at + size] = (random.choice(NUMBERS) % 256**size).to_bytes(size, "little")
        elif kind < 5:
            data[at : at + 1] = [byte ^ 1 << random.randrange(8) for byte in data[at : at + 1]]
        elif kind == 5:
            data[at : at + size] = random.randbytes(random.randrange(9))
        elif kind == 6:
            data[at:at] = data[random.randrange(len(data) or 1) :][: random.randrange(64)]
        else:
            del data[at : random.choice([at + size, len(data)])]
    return bytes(data)


def changed(value, random):
    """A JSON value in which one part is replaced or left out."""
    if isinstance(value, (dict, list)) and value and random.random() < 0.93:
        value = copy.copy(value)
        key = random.choice(list(value) if isinstance(value, dict) else range(len(value)))
        if random.random() < 0.08:
            del value[key]
        else:
            value[key] = changed(value[key], random)
        return value
    return random.choice(NUMBERS if type(value) is int and random.random() < 0.7 else VALUES + NUMBERS[:5])


def repickled(data, random):
    """A pickle in which a few instructions are replaced, left out or repeated."""
    operations = list(pickletools.genops(data))
    starts = [start for _, _, start in operations]
    parts = [data[start:end] for start, end in zip(starts, [*starts[1:], len(data)], strict=True)]
    numbers = [at for at, (_, argument, _) in enumerate(operations) if type(argument) is int]
    for _ in range(random.choice([1, 1, 2, 4])):
        at, kind = random.randrange(len(parts)), random.randrange(6)
        if kind < 3:
            parts[random.choice(numbers)] = pickle.dumps(random.choice(NUMBERS), 2)[2:-1]
        elif kind == 3:
            parts[at] = pickle.dumps(random.choice(VALUES), 2)[2:-1]
        elif kind == 4:
            parts[at] = random.choice(parts) * random.choice([0, 1, 2, 1000])
        else:
            code = random.choice(pickletools.opcodes).code.encode("latin-1")
            parts[at] += code + random.choice([b"", b"\0", b"\xff\xff\xff\x7f", b"\xff" * 7 + b"\0"])
    return b"".join(parts)


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def zipped(contents, compression=zipfile.ZIP_STORED):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        for name, data in contents.items():
            archive.writestr(zipfile.ZipInfo(name), data, compression)
    return file.getvalue()
