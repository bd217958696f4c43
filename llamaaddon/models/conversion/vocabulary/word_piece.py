"""WordPiece: the tokenizer of BERT and DistilBERT."""

from gguf import GGUFWriter

from llamaaddon._core.tokenizer import LONGEST_WORD
from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.vocabulary.pipeline import WORD_START, framing, kinds, steps
from llamaaddon.models.conversion.vocabulary.tokens import add_tokens, named_tokens

# The options of tokenizer_config.json that transformers puts before the normalizer's own.
_OVERRIDING = {
    "do_lower_case": "lowercase",
    "strip_accents": "strip_accents",
    "tokenize_chinese_chars": "handle_chinese_chars",
}


def add(writer: GGUFWriter, folder: Folder, size: int) -> list[str]:
    tokenizer = folder.tokenizer
    model = tokenizer["model"]
    require("the subword prefix", model["continuing_subword_prefix"], "##")
    require("the normalizer", kinds(tokenizer, "normalizer"), ["BertNormalizer"])
    require("the pre-tokenizer", kinds(tokenizer, "pre_tokenizer"), ["BertPreTokenizer"])
    [normalizer], given = steps(tokenizer, "normalizer"), folder.tokenizer_config
    normalizer = normalizer | {option: given[key] for key, option in _OVERRIDING.items() if key in given}
    for option in ("clean_text", "handle_chinese_chars"):
        require(f"the normalizer option {option}", normalizer[option], True)
    first, last = framing(tokenizer)
    if first is None or last is None:
        raise Unsupported("a WordPiece tokenizer that does not add [CLS] and [SEP]")

    lowercase, strip_accents = normalizer["lowercase"], normalizer.get("strip_accents")
    lowercased_before = folder.sentence_config.get("do_lower_case", False)
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase or lowercased_before)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", lowercase if strip_accents is None else strip_accents
    )
    if (longest := model.get("max_input_chars_per_word", 100)) != 100:
        writer.add_uint32(LONGEST_WORD, min(longest, 2**30))
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    pieces = {
        index: text[2:] if text.startswith("##") and text != "##" else WORD_START + text
        for text, index in model["vocab"].items()
    }
    tokens = add_tokens(writer, folder, size, pieces)
    named = named_tokens(folder, tokens)
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    writer.add_unk_token_id(model["vocab"][model["unk_token"]])
    writer.add_pad_token_id(named.get("pad", 0))
    if "mask" in named:
        writer.add_mask_token_id(named["mask"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)
    return tokens
