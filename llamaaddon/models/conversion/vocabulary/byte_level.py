"""Byte-level BPE: the tokenizers of GPT-2, RoBERTa, Llama 3 and Qwen."""

from gguf import GGUFWriter

from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Uncovered, Unsupported
from llamaaddon.models.conversion.vocabulary.pipeline import kinds, merges, steps
from llamaaddon.models.conversion.vocabulary.tokens import add_tokens

# The split pattern in Llama 3's tokenizer.json, and its variant that takes digits one by one.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS_AND_DIGITS = _WORDS.replace("{1,3}", "")
# That of Mistral's Tekken, which also splits where the case changes.
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_CASED_WORDS = (
    f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# (the pre-tokenizer's steps as `_describe_split` spells them, ignore_merges): llama.cpp's name for that.
_PIPELINES: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((f"Split {_WORDS}", "ByteLevel without regex"), True): "llama-bpe",
    ((f"Split {_WORDS}", "ByteLevel without regex"), False): "dbrx",
    ((f"Split {_WORDS_AND_DIGITS}", "ByteLevel without regex"), False): "qwen2",
    ((f"Split {_CASED_WORDS}", "ByteLevel without regex"), True): "tekken",
}


def add(writer: GGUFWriter, folder: Folder, size: int) -> list[str]:
    tokenizer = folder.tokenizer
    model = tokenizer["model"]
    for kind in kinds(tokenizer, "normalizer"):
        if kind != "NFC":
            raise Unsupported(f"the normalizer {kind}")
    splits = tuple(_describe_split(step) for step in steps(tokenizer, "pre_tokenizer"))
    ignore_merges = bool(model.get("ignore_merges"))
    if (splits, ignore_merges) not in _PIPELINES:
        raise Uncovered(f"the pre-tokenizer [{', '.join(splits)}] with ignore_merges={ignore_merges}")
    if splits == ("ByteLevel",) and folder.tokenizer_config.get("add_prefix_space"):
        raise Unsupported("add_prefix_space in tokenizer_config.json")

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_PIPELINES[splits, ignore_merges])
    composes = bool(kinds(tokenizer, "normalizer"))
    if composes or _PIPELINES[splits, ignore_merges] == "qwen2":  # for which it is the default
        writer.add_bool("tokenizer.ggml.normalizer.nfc", composes)
    writer.add_token_merges(merges(tokenizer))
    # Otherwise some pipelines detokenize " ." as ".".
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    return add_tokens(writer, folder, size, {index: text for text, index in model["vocab"].items()})


def _describe_split(step: Json) -> str:
    """A pre-tokenizer step in words, with every option that changes the tokens."""
    kind: str = step["type"]
    if kind == "ByteLevel":
        regex = "" if step.get("use_regex", True) else " without regex"
        return kind + regex + (" with add_prefix_space" if step.get("add_prefix_space") else "")
    if kind == "Digits":
        return kind if step.get("individual_digits") else "Digits in runs"
    if kind == "Split":
        usual = step["behavior"] == "Isolated" and not step.get("invert")
        manner = "" if usual else f" ({step['behavior']}, invert={step.get('invert')})"
        return f"Split {step['pattern'].get('Regex', step['pattern'])}{manner}"
    return kind
