"""Reading text as editors save it."""

import codecs


def decode_text(data: bytes, origin: str, error: type[ValueError] = ValueError) -> str:
    """A file's text, from UTF-8 or marked UTF-16 with any line endings. `origin` names it in an `error`."""
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return data.decode(encoding).replace("\r\n", "\n").replace("\r", "\n")
    except UnicodeDecodeError as failure:
        line = data.count(b"\n", 0, failure.start) + 1
        raise error(f"{origin}, line {line}: the text is not valid UTF-8") from None
