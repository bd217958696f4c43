"""From tokenizer.json to llama.cpp's tokenizers.

llama.cpp has a fixed set of pipelines, so each stage of the tokenizer is matched against those.
"""

from gguf import GGUFWriter

from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require
from llamaaddon.models.conversion.vocabulary import byte_level, sentence_piece, unigram, word_piece
from llamaaddon.models.conversion.vocabulary.pipeline import check_token_ids
from llamaaddon.models.conversion.vocabulary.tokens import add_generation_tokens

_KINDS = {
    "byte-level BPE": byte_level.add,
    "SentencePiece BPE": sentence_piece.add,
    "Unigram": unigram.add,
    "WordPiece": word_piece.add,
}


def add_tokenizer(writer: GGUFWriter, folder: Folder, size: int, *supported: str) -> None:
    """Add the folder's tokenizer, for a model with `size` tokens. It must be of a `supported` kind."""
    tokenizer = folder.tokenizer
    kind = tokenizer_kind(tokenizer)
    require("the tokenizer", kind, *supported)
    check_token_ids(tokenizer)
    tokens = _KINDS[kind](writer, folder, size)
    if kind != "WordPiece":
        if folder.sentence_config.get("do_lower_case"):
            raise Unsupported(f"do_lower_case with a {kind} tokenizer")
        add_generation_tokens(writer, folder, tokens)


def tokenizer_kind(tokenizer: Json) -> str:
    model = tokenizer["model"]
    # Old files do not name their model.
    kind: str = model.get(
        "type", "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    )
    if kind != "BPE":
        return kind
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        require(f"the tokenizer option {option}", model.get(option) or None, None)
    return "SentencePiece BPE" if model.get("byte_fallback") else "byte-level BPE"
