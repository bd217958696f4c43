"""SentencePiece's BPE model, with a token for each byte: the tokenizers of Llama 2, Mistral and Gemma."""

from gguf import GGUFWriter, TokenType

from llamaaddon._core.tokenizer import PREPEND_SCHEME
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.vocabulary.pipeline import WORD_START, kinds, merges, steps
from llamaaddon.models.conversion.vocabulary.tokens import add_tokens

_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": WORD_START}
_PREPEND = {"type": "Prepend", "prepend": WORD_START}


def add(writer: GGUFWriter, folder: Folder, size: int) -> list[str]:
    tokenizer = folder.tokenizer
    vocabulary, pairs, scheme = tokenizer["model"]["vocab"], merges(tokenizer), _prepend_scheme(tokenizer)
    require("the tokenizer option ignore_merges", bool(tokenizer["model"].get("ignore_merges")), False)
    byte_tokens = [f"<0x{byte:02X}>" for byte in range(256)]
    for byte, text in enumerate(byte_tokens):
        if text not in vocabulary and not (byte < 128 and chr(byte) in vocabulary):
            raise Unsupported(f"a SentencePiece vocabulary without the token {text}")

    types = {vocabulary[text]: TokenType.BYTE for text in byte_tokens if text in vocabulary}
    # Gemma also lists its runs of whitespace as added tokens, whose marks llama.cpp would print as they are.
    blanks = (index for text, index in vocabulary.items() if not text.replace(WORD_START, "").strip())
    types |= dict.fromkeys(blanks, TokenType.NORMAL)
    if (unknown := tokenizer["model"].get("unk_token")) in vocabulary:
        types[vocabulary[unknown]] = TokenType.UNKNOWN
    tokens = add_tokens(writer, folder, size, {index: text for text, index in vocabulary.items()}, types)

    writer.add_add_space_prefix(scheme != "never")
    if scheme == "always":
        writer.add_tokenizer_model("llama")
        if kinds(tokenizer, "pre_tokenizer") == ["Metaspace"]:  # which, unlike Prepend, adds no second space
            writer.add_string(PREPEND_SCHEME, scheme)
        ranks = _ranks(tokenizer, pairs)
        writer.add_token_scores([-float(ranks.get(text, 0)) for text in tokens])
        return tokens

    # This pipeline follows the merges themselves, on whole lines.
    for pair in pairs:
        if "\n" in pair and pair.strip("\n "):
            raise Unsupported(f"the merge {pair!r}, which joins a line break to text,")
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("sarvam-moe")
    writer.add_string(PREPEND_SCHEME, scheme)
    writer.add_token_merges(pairs)
    return tokens


def _prepend_scheme(tokenizer: Json) -> str:
    """Where a space is put: "never", before the "first" text, or "always", also after each added token."""
    normalizer, splits = steps(tokenizer, "normalizer"), steps(tokenizer, "pre_tokenizer")
    if _MARK_SPACES in normalizer:  # then a split at spaces finds none
        splits = [step for step in splits if step.get("pattern") != {"String": " "} or step.get("invert")]
    if not splits and normalizer in ([_MARK_SPACES], [_PREPEND, _MARK_SPACES]):
        return "always" if _PREPEND in normalizer else "never"
    if normalizer or kinds(tokenizer, "pre_tokenizer") != ["Metaspace"]:
        stages = kinds(tokenizer, "normalizer") + kinds(tokenizer, "pre_tokenizer")
        raise Unsupported(f"a SentencePiece tokenizer with the steps [{', '.join(stages)}]")
    [metaspace] = splits
    require("the Metaspace replacement", metaspace["replacement"], WORD_START)
    require("the Metaspace split", metaspace.get("split", True), False)
    scheme: str = metaspace.get("prepend_scheme", "always")
    require("the Metaspace prepend_scheme", scheme, "never", "first", "always")
    return scheme


def _ranks(tokenizer: Json, pairs: list[str]) -> dict[str, int]:
    """The rank of the first merge that gives each piece.

    llama.cpp, like SentencePiece, joins any two pieces that spell a third, so the merges must say the same.
    """
    pieces = tokenizer["model"]["vocab"].keys() - {
        added["content"] for added in tokenizer.get("added_tokens", [])
    }
    listed, lengths = set(pairs), {len(piece) for piece in pieces}
    for piece in sorted(pieces):
        for cut in range(1, len(piece)):
            if (
                cut in lengths
                and piece[:cut] in pieces
                and piece[cut:] in pieces
                and f"{piece[:cut]} {piece[cut:]}" not in listed
            ):
                raise Unsupported(
                    f"a SentencePiece vocabulary with no merge of {piece[:cut]!r} and {piece[cut:]!r}"
                )
    return {pair.replace(" ", ""): rank for rank, pair in reversed(list(enumerate(pairs)))}
