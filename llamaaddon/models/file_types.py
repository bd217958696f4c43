"""The file types that a conversion can write."""

# Values of `llama_ftype`. The smallest I-quants are left out, because they need an importance matrix.
FILE_TYPES = {
    "f32": 0,
    "f16": 1,
    "bf16": 32,
    "q8_0": 7,
    "q6_k": 18,
    "q5_k_m": 17,
    "q5_k_s": 16,
    "q5_1": 9,
    "q5_0": 8,
    "q4_k_m": 15,
    "q4_k_s": 14,
    "q4_1": 3,
    "q4_0": 2,
    "iq4_nl": 25,
    "iq4_xs": 30,
    "q3_k_l": 13,
    "q3_k_m": 12,
    "q3_k_s": 11,
    "iq3_m": 27,
    "iq3_s": 26,
    "q2_k": 10,
}

# Types of our own: one of the above, and the tensors that stay at F16. In BERT, rounding the values'
# projection moves an embedding about as much as rounding all the rest does.
MIXTURES = {"q8_0_l": ("q8_0", r"attn_v\.weight")}
NAMES = [*FILE_TYPES, *MIXTURES]

FLOAT_TYPES = ("f32", "f16", "bf16")


def file_type_name(name: str) -> str:
    """Return the one of `NAMES` that `name` spells in any case, or raise `ValueError`."""
    if not isinstance(name, str):
        raise TypeError(f"the file type must be a name such as 'q8_0', not {type(name).__name__}")
    if name.lower() not in NAMES:
        raise ValueError(f"unknown file type {name!r}; choose from {', '.join(NAMES)}")
    return name.lower()
