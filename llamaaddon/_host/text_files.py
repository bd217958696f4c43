"""From bytes to text: files as editors save them, and tokens as they come."""

import codecs
import encodings.utf_8


def decode_text(
    data: bytes, origin: str, error: type[ValueError] = ValueError, *, keep_line_ends: bool = False
) -> str:
    """A file's text, in whatever encoding it has, with line feeds. `origin` names it in an `error`."""
    encoding = _encoding_of(data)
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise error(f"{origin}, line {line}: the text is not valid {encoding.upper()}") from None
    return text if keep_line_ends else text.replace("\r\n", "\n").replace("\r", "\n")


def stream_decoder() -> codecs.IncrementalDecoder:
    """For the bytes of tokens. It keeps half a character for the next, and gives U+FFFD for a stray byte."""
    return encodings.utf_8.IncrementalDecoder("replace")


def _encoding_of(data: bytes) -> str:
    """What is mostly UTF-8 is not asked about: a guess can garble it as UTF-7, or hide a damaged byte."""
    sound = data.decode(errors="ignore")
    strays, accented = len(data) - len(sound.encode()), len(sound) - len(sound.encode("ascii", "ignore"))
    if strays <= accented and b"\0" not in data:
        return "utf-8"
    import chardet

    guesses = chardet.detect_all(data, ignore_threshold=True, max_bytes=len(data))
    close = [guess["encoding"] for guess in guesses if 2 * guess["confidence"] >= guesses[0]["confidence"]]
    # A few accents fit many code pages, of which this is by far the commonest.
    return "Windows-1252" if "Windows-1252" in close else close[0] or "utf-8"
