"""Reading the stages of tokenizer.json."""

from llamaaddon.models.conversion.folder import Json
from llamaaddon.models.conversion.refusal import Unsupported, require

WORD_START = "\u2581"

_FIXED_FRAMES = ("BertProcessing", "RobertaProcessing")


def steps(tokenizer: Json, stage: str) -> list[Json]:
    """A stage of the pipeline as a flat list, whether it is absent, one step or nested sequences."""

    def flatten(step: Json | None) -> list[Json]:
        if step is None:
            return []
        if step["type"] != "Sequence":
            return [step]
        members = step.get("normalizers") or step.get("pretokenizers") or step.get("processors") or []
        return [leaf for member in members for leaf in flatten(member)]

    return flatten(tokenizer.get(stage))


def kinds(tokenizer: Json, stage: str) -> list[str]:
    return [step["type"] for step in steps(tokenizer, stage)]


def merges(tokenizer: Json) -> list[str]:
    """The pairs of a BPE model in order of rank, each with a space between its halves."""
    return [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]]


def framing(tokenizer: Json) -> tuple[int | None, int | None]:
    """The tokens that the post-processor puts before and after a single text."""
    before: list[int] = []
    after: list[int] = []
    for step in steps(tokenizer, "post_processor"):
        require("the post-processor", step["type"], "ByteLevel", "TemplateProcessing", *_FIXED_FRAMES)
        if step["type"] in _FIXED_FRAMES:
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


def check_token_ids(tokenizer: Json) -> None:
    """Raise `ValueError` for one that is no row's number."""
    model = tokenizer["model"]
    ids = [added["id"] for added in tokenizer.get("added_tokens", [])]
    ids += model["vocab"].values() if isinstance(model.get("vocab"), dict) else []
    for index in (*ids, *(each for each in (model.get("unk_id"), *framing(tokenizer)) if each is not None)):
        if type(index) is not int or index < 0:
            raise ValueError(f"a token's id in tokenizer.json must be an integer of 0 or more, not {index!r}")


def pair_layout(tokenizer: Json) -> str:
    """How two texts are joined, in the notation of `tokenizers`, with `sep` for the closing token."""
    last, layout = framing(tokenizer)[1], []
    for step in steps(tokenizer, "post_processor"):
        if step["type"] == "RobertaProcessing":
            return "cls A sep sep B sep"
        if step["type"] == "BertProcessing":
            return "cls A sep B:1 sep:1"
        for item in step.get("pair", []):
            [(kind, entry)] = item.items()
            name = entry["id"]
            if kind == "SpecialToken":
                name = "sep" if step["special_tokens"][name]["ids"] == [last] else "cls"
            layout.append(f"{name}:{entry['type_id']}" if entry.get("type_id") else name)
    return " ".join(layout)
