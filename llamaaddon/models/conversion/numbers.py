"""Checks the numbers in a folder's settings. A wrong one would convert, and give a model of nonsense."""

import math
from collections.abc import Callable

from llamaaddon.models.conversion.folder import Folder, Json

MAX_SIZE = 2**20  # a conversion makes lists and arrays of these sizes before it has seen the weights

_RULES: list[tuple[str, str, Callable[[float], bool]]] = [
    (
        "vocab_size hidden_size intermediate_size head_dim num_hidden_layers num_attention_heads "
        "num_key_value_heads max_position_embeddings original_max_position_embeddings type_vocab_size "
        "d_model d_ff d_kv n_positions num_layers num_decoder_layers num_heads "
        "relative_attention_num_buckets n_embd n_inner n_layer n_head dim hidden_dim n_layers n_heads "
        "sliding_window_pattern",
        "an integer above 0",
        lambda value: isinstance(value, int) and 0 < value < 2**31,
    ),
    (
        "vocab_size hidden_size head_dim num_labels n_embd dim",
        f"at most {MAX_SIZE:,}",
        lambda value: value <= MAX_SIZE,
    ),
    (
        "rope_theta factor low_freq_factor high_freq_factor repetition_penalty rope_local_base_freq "
        "query_pre_attn_scalar final_logit_softcapping",
        "a number above 0",
        lambda value: 0 < value < math.inf,
    ),
    (
        "rms_norm_eps layer_norm_eps layer_norm_epsilon temperature",
        "a number of 0 or more",
        lambda value: 0 <= value < math.inf,
    ),
    (
        "sliding_window",
        "an integer of 0 or more",
        lambda value: isinstance(value, int) and 0 <= value < 2**31,
    ),
    ("top_p min_p", "a number from 0 to 1", lambda value: 0 <= value <= 1),
]


def check_numbers(folder: Folder) -> None:
    """Raise `ValueError`, naming the file and the key, for a value that cannot be meant."""
    config = folder.config
    rope = config.get("rope_parameters", {})
    for_each_layer_type = [each for each in rope.values() if isinstance(each, dict)]
    for settings in (config, config.get("rope_scaling", {}), rope, *for_each_layer_type):
        _check(settings, "config.json")
    _check(folder.json("generation_config.json", {}), "generation_config.json")


def _check(settings: Json, file: str) -> None:
    for keys, kind, holds in _RULES:
        for key in keys.split():
            value = settings.get(key)
            if value is not None and not (type(value) in (int, float) and holds(value)):
                raise ValueError(f"{key} in {file} must be {kind}, not {value!r}")
    for key in ("bos_token_id", "eos_token_id"):
        value = settings.get(key)
        if any(type(each) not in (int, type(None)) for each in (value if type(value) is list else [value])):
            raise ValueError(f"{key} in {file} must be an integer or a list of them, not {value!r}")
