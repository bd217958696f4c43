"""Text files, however an editor has saved them."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from llamaaddon import decode_text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32", "cp1252"])
@pytest.mark.parametrize(
    "text", ["El niño come piña en España.\n", "Größe: “naïve” – 5 €\n", '{"name": "Zoë"}\n']
)
def test_each_usual_encoding_is_read(text, encoding):
    saved = text.replace("\n", "\r\n")
    assert decode_text(saved.encode(encoding), "it") == text
    assert decode_text(saved.encode(encoding), "it", keep_line_ends=True) == saved


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("こんにちは、世界。今日はいい天気ですね", "cp932"),  # some of its bytes pass for UTF-8
        ("Zażółć gęślą jaźń, to jest bardzo ważne", "cp1250"),
        ("Привет, мир", "cp1251"),
    ],
)
def test_another_code_page_is_read_where_the_text_shows_which(text, encoding):
    assert decode_text(text.encode(encoding), "it") == text


@given(st.text(st.characters(codec="utf-8", exclude_characters="\0\r\ufeff")), st.integers(0, 1))
@example("a+AGE-b +ZeVnLIqe-", 0)  # UTF-7, to look at
@example("x ~{<:Ky2;S{#,NpJ)l6HK!#~} y", 0)  # and HZ
def test_utf_8_is_never_taken_for_anything_else(text, is_late):
    text = "a" * 300_000 * is_late + text
    assert decode_text(text.encode(), "it") == text
