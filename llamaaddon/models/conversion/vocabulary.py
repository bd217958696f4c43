"""From tokenizer.json to llama.cpp's tokenizers: byte-level BPE, WordPiece and Unigram.

llama.cpp has a fixed set of pipelines, so each stage of the tokenizer is matched against those.
"""

import base64
from collections import Counter

from gguf import GGUFWriter, TokenType

from llamaaddon.models.conversion.folder import Folder, Json
from llamaaddon.models.conversion.refusal import Unsupported, require

_WORD_START = "\u2581"


# The split pattern in Llama 3's tokenizer.json, and its variant that takes digits one by one.
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_WORDS_AND_DIGITS = _WORDS.replace("{1,3}", "")

# (the pre-tokenizer's steps as `_describe_split` spells them, ignore_merges): llama.cpp's name for that.
_BPE_PIPELINES: dict[tuple[tuple[str, ...], bool], str] = {
    (("ByteLevel",), False): "gpt-2",
    (("Digits", "ByteLevel"), False): "smollm",
    ((f"Split {_WORDS}", "ByteLevel without regex"), True): "llama-bpe",
    ((f"Split {_WORDS}", "ByteLevel without regex"), False): "dbrx",
    ((f"Split {_WORDS_AND_DIGITS}", "ByteLevel without regex"), False): "qwen2",
}

# llama.cpp ends generation at these by their spelling, so they need none of its two spare slots.
_TURN_ENDINGS = ("<|eot_id|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>")
_KNOWN_ENDINGS = (*_TURN_ENDINGS, "<|eom_id|>")


def add_byte_level_bpe(writer: GGUFWriter, folder: Folder) -> None:
    """Add a GPT-2 style tokenizer, with its special tokens."""
    tokenizer = _read(folder, "BPE")
    model = tokenizer["model"]
    if model.get("byte_fallback"):
        raise Unsupported("a SentencePiece BPE tokenizer (byte_fallback)")
    for option in ("dropout", "continuing_subword_prefix", "end_of_word_suffix"):
        require(f"the tokenizer option {option}", model.get(option) or None, None)
    for step in _steps(tokenizer, "normalizer"):
        raise Unsupported(f"the normalizer {step['type']}")
    splits = tuple(_describe_split(step) for step in _steps(tokenizer, "pre_tokenizer"))
    ignore_merges = bool(model.get("ignore_merges"))
    if (splits, ignore_merges) not in _BPE_PIPELINES:
        raise Unsupported(f"the pre-tokenizer [{', '.join(splits)}] with ignore_merges={ignore_merges}")

    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(_BPE_PIPELINES[splits, ignore_merges])
    writer.add_token_merges([pair if isinstance(pair, str) else " ".join(pair) for pair in model["merges"]])
    # Otherwise some pipelines detokenize " ." as ".".
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    tokens = _add_tokens(writer, folder, tokenizer, {index: text for text, index in model["vocab"].items()})
    _add_generation_tokens(writer, folder, tokenizer, tokens)


def add_word_piece(writer: GGUFWriter, folder: Folder) -> None:
    """Add BERT's tokenizer, with its special tokens."""
    tokenizer = _read(folder, "WordPiece")
    model = tokenizer["model"]
    require("the subword prefix", model["continuing_subword_prefix"], "##")
    require("the normalizer", _kinds(tokenizer, "normalizer"), ["BertNormalizer"])
    require("the pre-tokenizer", _kinds(tokenizer, "pre_tokenizer"), ["BertPreTokenizer"])
    [normalizer] = _steps(tokenizer, "normalizer")
    for option in ("clean_text", "handle_chinese_chars"):
        require(f"the normalizer option {option}", normalizer[option], True)
    first, last = _framing(tokenizer)
    if first is None or last is None:
        raise Unsupported("a WordPiece tokenizer that does not add [CLS] and [SEP]")

    lowercase, strip_accents = normalizer["lowercase"], normalizer.get("strip_accents")
    lowercased_before = folder.json("sentence_bert_config.json", {}).get("do_lower_case", False)
    writer.add_tokenizer_model("bert")
    writer.add_bool("tokenizer.ggml.normalizer.lowercase", lowercase or lowercased_before)
    writer.add_bool(
        "tokenizer.ggml.normalizer.strip_accents", lowercase if strip_accents is None else strip_accents
    )
    # WordPiece marks the pieces that continue a word; llama.cpp marks those that start one.
    pieces = {
        index: text[2:] if text.startswith("##") and text != "##" else _WORD_START + text
        for text, index in model["vocab"].items()
    }
    named = _named_tokens(folder, _add_tokens(writer, folder, tokenizer, pieces))
    writer.add_bos_token_id(first)
    writer.add_eos_token_id(last)
    writer.add_sep_token_id(last)
    writer.add_unk_token_id(model["vocab"][model["unk_token"]])
    writer.add_pad_token_id(named.get("pad", 0))
    if "mask" in named:
        writer.add_mask_token_id(named["mask"])
    writer.add_add_bos_token(True)
    writer.add_add_eos_token(True)


def add_unigram(writer: GGUFWriter, folder: Folder) -> None:
    """Add T5's SentencePiece tokenizer, with its special tokens."""
    tokenizer = _read(folder, "Unigram")
    model = tokenizer["model"]
    require("the tokenizer option byte_fallback", bool(model.get("byte_fallback")), False)
    splits = _kinds(tokenizer, "pre_tokenizer")
    require("the pre-tokenizer", splits, ["Metaspace"], ["WhitespaceSplit", "Metaspace"])
    metaspace = _steps(tokenizer, "pre_tokenizer")[-1]
    require("the Metaspace replacement", metaspace["replacement"], _WORD_START)
    require("the Metaspace prepend_scheme", metaspace.get("prepend_scheme", "always"), "always")
    require("the Metaspace add_prefix_space", metaspace.get("add_prefix_space", True), True)

    merges_spaces = "WhitespaceSplit" in splits
    for step in _steps(tokenizer, "normalizer"):
        if step["type"] == "Precompiled":
            writer.add_precompiled_charsmap(base64.b64decode(step["precompiled_charsmap"]))
        elif step.get("pattern") == {"Regex": " {2,}"} and step["content"] in (" ", _WORD_START):
            merges_spaces = True
        elif step["type"] != "Strip":
            raise Unsupported(f"the normalizer {step['type']}")

    writer.add_tokenizer_model("t5")
    writer.add_add_space_prefix(True)
    writer.add_remove_extra_whitespaces(merges_spaces)
    pieces = {index: text for index, (text, _) in enumerate(model["vocab"])}
    tokens = _add_tokens(writer, folder, tokenizer, pieces, unknown=model["unk_id"])
    scores = [float(score) for _, score in model["vocab"]]
    writer.add_token_scores(scores + [0.0] * (len(tokens) - len(scores)))
    _add_generation_tokens(writer, folder, tokenizer, tokens)


def _read(folder: Folder, kind: str) -> Json:
    tokenizer: Json = folder.json("tokenizer.json", {})
    if not tokenizer:
        raise Unsupported("a tokenizer without tokenizer.json")
    model = tokenizer["model"]
    # Old files do not name their model.
    guess = "BPE" if "merges" in model else "Unigram" if "unk_id" in model else "WordPiece"
    require("the tokenizer", model.get("type", guess), kind)
    return tokenizer


def _steps(tokenizer: Json, stage: str) -> list[Json]:
    """A stage of the pipeline as a flat list, whether it is absent, one step or nested sequences."""

    def flatten(step: Json | None) -> list[Json]:
        if step is None:
            return []
        if step["type"] != "Sequence":
            return [step]
        members = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
        return [leaf for member in members for leaf in flatten(member)]

    return flatten(tokenizer.get(stage))


def _kinds(tokenizer: Json, stage: str) -> list[str]:
    return [step["type"] for step in _steps(tokenizer, stage)]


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


def _framing(tokenizer: Json) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a single text."""
    before: list[int] = []
    after: list[int] = []
    for step in _steps(tokenizer, "post_processor"):
        require("the post-processor", step["type"], "ByteLevel", "TemplateProcessing", "BertProcessing")
        if step["type"] == "BertProcessing":
            before.append(step["cls"][1])
            after.append(step["sep"][1])
        side = before
        for item in step.get("single", []):
            if "Sequence" in item:
                side = after
            else:
                side += step["special_tokens"][item["SpecialToken"]["id"]]["ids"]
    if len(before) > 1 or len(after) > 1:
        raise Unsupported("a post-processor that adds several tokens on one side")
    return next(iter(before), None), next(iter(after), None)


def _add_tokens(
    writer: GGUFWriter, folder: Folder, tokenizer: Json, pieces: dict[int, str], unknown: int | None = None
) -> list[str]:
    """Add one token per embedding row: `pieces`, the added tokens, and fillers. Returns their texts."""
    entries = {index: (text, TokenType.NORMAL) for index, text in pieces.items()}
    for added in tokenizer.get("added_tokens", []):
        options = [option for option in ("lstrip", "rstrip", "single_word") if added.get(option)]
        if added.get("normalized") and not added["special"] and _steps(tokenizer, "normalizer"):
            options.append("normalized")
        if options:
            raise Unsupported(f"the option {options[0]} of the added token {added['content']!r}")
        entries[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    if unknown is not None:
        entries[unknown] = entries[unknown][0], TokenType.UNKNOWN

    size = folder.config["vocab_size"]
    if max(entries) >= size:
        raise ValueError(f"the tokenizer has {max(entries) + 1} tokens, but vocab_size is {size}")
    # No tokenizer looks up a piece that has a plain space, so no text turns into a filler.
    rows = [entries.get(index) or (f"<unused {index}>", TokenType.UNUSED) for index in range(size)]
    tokens = [text for text, _ in rows]
    [(commonest, count)] = Counter(tokens).most_common(1)
    if count > 1:
        raise Unsupported(f"a vocabulary that has {commonest!r} twice")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for _, kind in rows])
    return tokens


def _named_tokens(folder: Folder, tokens: list[str]) -> dict[str, int]:
    """The ids of the tokens that the tokenizer's settings give a role, such as {"eos": 2}."""
    settings = folder.json("special_tokens_map.json", {}) | folder.json("tokenizer_config.json", {})
    named = {}
    for role in ("bos", "eos", "unk", "pad", "mask"):
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if text in tokens:
            named[role] = tokens.index(text)
    return named


def _add_generation_tokens(writer: GGUFWriter, folder: Folder, tokenizer: Json, tokens: list[str]) -> None:
    """Add the tokens that frame a prompt and those that end generation."""

    def configured(role: str) -> list[int]:
        key = f"{role}_token_id"
        given = folder.json("generation_config.json", {}).get(key)
        ids = folder.config.get(key, []) if given is None else given
        return [index for index in (ids if isinstance(ids, list) else [ids]) if index in range(len(tokens))]

    first, last = _framing(tokenizer)
    named = {role: ids[0] for role in ("bos", "eos") if (ids := configured(role))}
    named |= _named_tokens(folder, tokens)
    named |= {role: index for role, index in (("bos", first), ("eos", last)) if index is not None}
    if "eos" not in named:  # llama.cpp would pick an ordinary token
        raise ValueError("neither eos_token nor eos_token_id names a token of its vocabulary")
    for role, add in (
        ("bos", writer.add_bos_token_id),
        ("eos", writer.add_eos_token_id),
        ("unk", writer.add_unk_token_id),
        ("pad", writer.add_pad_token_id),
    ):
        if role in named:
            add(named[role])
    writer.add_add_bos_token(first is not None)
    writer.add_add_eos_token(last is not None)

    endings = [
        each for each in configured("eos") if each != named["eos"] and tokens[each] not in _KNOWN_ENDINGS
    ]
    if len(endings) > 2:
        raise Unsupported(f"a list of {len(configured('eos'))} end-of-sequence tokens")
    if endings:
        writer.add_eom_token_id(endings[0])
    # Left to itself, llama.cpp takes the first such spelling in a hash table, which varies between builds.
    if turn_endings := endings[1:] or [tokens.index(text) for text in _TURN_ENDINGS if text in tokens]:
        writer.add_eot_token_id(turn_endings[0])
