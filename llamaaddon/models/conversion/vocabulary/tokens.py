"""The list of tokens, and the roles that some of them have."""

from collections import Counter

from gguf import GGUFWriter, TokenType

from llamaaddon.models.conversion.folder import Folder
from llamaaddon.models.conversion.refusal import Unsupported
from llamaaddon.models.conversion.vocabulary.pipeline import framing, steps

# llama.cpp ends generation at these by their spelling, so they need none of its two spare slots.
_TURN_ENDINGS = ("<|eot_id|>", "<|endoftext|>", "<|im_end|>", "<|end|>", "<|end_of_text|>", "<end_of_turn>")
_KNOWN_ENDINGS = (*_TURN_ENDINGS, "<|eom_id|>")


def add_tokens(
    writer: GGUFWriter,
    folder: Folder,
    size: int,
    pieces: dict[int, str],
    types: dict[int, TokenType] | None = None,
) -> list[str]:
    """Add and return `size` tokens: `pieces`, the added tokens, and fillers. `types` has the last word."""
    tokenizer = folder.tokenizer
    entries = {index: (text, TokenType.NORMAL) for index, text in pieces.items()}
    for added in tokenizer.get("added_tokens", []):
        if (
            added["special"] and added["id"] >= size
        ):  # a token of a larger model, such as Gemma's for pictures
            continue
        options = [option for option in ("lstrip", "rstrip", "single_word") if added.get(option)]
        if added["special"] and added["content"] == "<mask>":  # RoBERTa's, which no text to embed becomes
            options = []
        if added.get("normalized") and not added["special"] and steps(tokenizer, "normalizer"):
            options.append("normalized")
        if options:
            raise Unsupported(f"the option {options[0]} of the added token {added['content']!r}")
        entries[added["id"]] = (
            added["content"],
            TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED,
        )
    entries |= {index: (entries[index][0], kind) for index, kind in (types or {}).items()}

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


def named_tokens(folder: Folder, tokens: list[str]) -> dict[str, int]:
    """The ids of the tokens that the tokenizer's settings give a role, such as {"eos": 2}."""
    settings = folder.json("special_tokens_map.json", {}) | folder.tokenizer_config
    named = {}
    for role in ("bos", "eos", "unk", "pad", "mask"):
        token = settings.get(f"{role}_token")
        text = token["content"] if isinstance(token, dict) else token
        if text in tokens:
            named[role] = tokens.index(text)
    return named


def add_generation_tokens(writer: GGUFWriter, folder: Folder, tokens: list[str]) -> None:
    """Add the tokens that frame a prompt and those that end generation."""

    def configured(role: str) -> list[int]:
        key = f"{role}_token_id"
        given = folder.json("generation_config.json", {}).get(key)
        ids = folder.config.get(key, []) if given is None else given
        return [index for index in (ids if isinstance(ids, list) else [ids]) if index in range(len(tokens))]

    first, last = framing(folder.tokenizer)
    named = {role: ids[0] for role in ("bos", "eos") if (ids := configured(role))}
    named |= named_tokens(folder, tokens)
    named |= {role: index for role, index in (("bos", first), ("eos", last)) if index is not None}
    if (unknown := folder.tokenizer["model"].get("unk_id")) is not None:
        named["unk"] = unknown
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
