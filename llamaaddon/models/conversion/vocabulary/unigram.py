"""SentencePiece's Unigram model: the tokenizers of T5 and XLM-RoBERTa."""

import base64

from gguf import GGUFWriter, TokenType

from llamaaddon._core.tokenizer import TRAILING_SPACE
from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.vocabulary.pipeline import WORD_START, kinds, steps
from llamaaddon.models.conversion.vocabulary.tokens import add_tokens


def add(writer: GGUFWriter, folder: Folder, size: int) -> list[str]:
    tokenizer = folder.tokenizer
    model = tokenizer["model"]
    require("the tokenizer option byte_fallback", bool(model.get("byte_fallback")), False)
    splits = kinds(tokenizer, "pre_tokenizer")
    require("the pre-tokenizer", splits, ["Metaspace"], ["WhitespaceSplit", "Metaspace"])
    metaspace = steps(tokenizer, "pre_tokenizer")[-1]
    require("the Metaspace replacement", metaspace["replacement"], WORD_START)
    require("the Metaspace prepend_scheme", metaspace.get("prepend_scheme", "always"), "always")
    require("the Metaspace add_prefix_space", metaspace.get("add_prefix_space", True), True)

    merges_spaces = "WhitespaceSplit" in splits
    for step in steps(tokenizer, "normalizer"):
        if step["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))
        elif step.get("pattern") == {"Regex": " {2,}"} and step["content"] in (" ", WORD_START):
            merges_spaces = True
        elif step["type"] != "Strip":
            raise Unsupported(f"the normalizer {step['type']}")
    if "Strip" in kinds(tokenizer, "normalizer") and not merges_spaces:
        raise Unsupported("a tokenizer that strips spaces, but does not merge them,")

    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(merges_spaces)
    add_trailing_space(writer, tokenizer)
    pieces = {index: text for index, (text, _) in enumerate(model["vocab"])}
    tokens = add_tokens(writer, folder, size, pieces, {model["unk_id"]: TokenType.UNKNOWN})
    scores = [float(score) for _, score in model["vocab"]]
    writer.add_token_scores(scores + [0.0] * (len(tokens) - len(scores)))
    return tokens


def add_trailing_space(writer: GGUFWriter, tokenizer: Json) -> None:
    """Note if a space at the end of a text is a token, which it never is to SentencePiece itself."""
    is_stripped = any(step.get("strip_right") for step in steps(tokenizer, "normalizer"))
    if kinds(tokenizer, "pre_tokenizer") == ["Metaspace"] and not is_stripped:
        writer.add_bool(TRAILING_SPACE, True)
