"""`llamaaddon batch`: what it reads, what it writes, and how it resumes."""

import json
import os
import re
import signal
import subprocess
import sys

import pytest
from server.serving import EMBEDDER, until

import llamaaddon
from llamaaddon.cli import main
from llamaaddon.cli.batch import ledger, reading


def request(name, prompt="a", url="/v1/completions", **body):
    body = {"model": "gpt-4o-mini", "prompt": prompt, "max_tokens": 2, "temperature": 0} | body
    return json.dumps({"custom_id": name, "method": "POST", "url": url, "body": body})


def lines_of(path):
    return [json.loads(line) for line in path.read_bytes().splitlines()]


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def batch(tmp_path, out, tiny_path):
    def run(lines, *flags, model=tiny_path):
        (tmp_path / "in").write_text("\n".join(lines), "utf-8")
        return main([*map(str, ["batch", tmp_path / "in", "-o", out, "-m", model, "--threads=1", *flags])])

    return run


def test_a_table_gets_the_engines_answers(batch, out, q8_path):
    flags = ["--prompt=What is the capital of {country}?", "--system=Be brief.", "--max-tokens=10"]
    assert batch(["n;Country", "1;France", "2;Italy"], *flags, "--temperature=0", model=q8_path) == 0
    bodies = {line["custom_id"]: line["response"]["body"] for line in lines_of(out)}
    assert "Paris" in bodies["row-2"]["choices"][0]["message"]["content"]
    assert "Rome" in bodies["row-3"]["choices"][0]["message"]["content"]


def test_embeddings_are_the_engines(batch, out):
    assert batch([request("e", None, url="/v1/embeddings", input="a river")], model=EMBEDDER) == 0
    with llamaaddon.SyncEngine(EMBEDDER, threads=1) as engine:
        expected = engine.embed(["a river"])[0]
    assert lines_of(out)[0]["response"]["body"]["data"][0]["embedding"] == pytest.approx(expected, abs=1e-5)


def test_a_bad_row_has_its_own_line_and_is_replaced_once_it_is_mended(batch, out, capsys):
    rows = [request("a", stream=True), "{oops", request("a"), request("b", url="/x"), request("c", top_p="1")]
    assert batch(rows) == 1
    assert "answered 1 of 5 rows" in capsys.readouterr().err
    [good] = [line for line in lines_of(out) if not line["error"]]
    assert good["response"]["body"]["object"] == "text_completion"
    messages = sorted(line["error"]["message"] for line in lines_of(out) if line["error"])
    starts = ["line 2: it is not valid JSON", "line 3: line 1 has the same", "line 4: url", "line 5: top_p"]
    assert [message[: len(start)] for message, start in zip(messages, starts, strict=True)] == starts
    assert batch([request("c"), request("b"), rows[0]]) == 0
    assert lines_of(out)[0] == good
    assert sorted(line["custom_id"] for line in lines_of(out)) == ["a", "b", "c"]


def test_an_output_that_is_not_this_batchs_is_left_alone(batch, out, capsys, long_path):
    assert batch([request("a")]) == 0
    before = out.read_bytes()
    assert batch([request("a", "changed")]) == batch([request("a")], model=long_path) == 1
    assert capsys.readouterr().err.count("answers another request or model") == 2
    assert out.read_bytes() == before
    for notes in ("my notes", "my notes\n", request("a")):
        out.write_text(notes)
        assert batch([request("a")]) == 1
        assert "was not written by batch" in capsys.readouterr().err
        assert out.read_text() == notes
    assert sorted(path.name for path in out.parent.iterdir()) == ["in", "out.jsonl"]


def test_after_a_kill_no_row_is_lost_or_doubled(batch, out, tmp_path, tiny_path, capsys):
    rows = [request(str(number), f"{number}", max_tokens=8, ignore_eos=True) for number in range(400)]
    (tmp_path / "first").write_text("\n".join([*rows, *(request(f"z{n}", "z") for n in range(5000))]))
    command = [sys.executable, "-m", "llamaaddon", "batch", tmp_path / "first", "-o", out, "-m", tiny_path]
    terminal, child_end = os.openpty()
    with subprocess.Popen(
        [*command, "--threads=1"], stderr=child_end, env=os.environ | {"TERM": "xterm"}
    ) as first:
        try:
            until(lambda: first.poll() or (out.exists() and out.read_bytes().count(b"\n") > 20))
            first.send_signal(signal.SIGSTOP)
            assert batch(rows) == 1
            assert "another batch is writing" in capsys.readouterr().err
            assert re.search(rb"0/5400.*left", os.read(terminal, 4096))
        finally:
            first.kill()
            os.close(terminal)
            os.close(child_end)
    kept = out.read_bytes().splitlines(keepends=True)[:20]
    out.write_bytes(b"".join(kept)[:-30])
    assert batch(rows) == 0
    assert out.read_bytes().startswith(b"".join(kept[:-1]))
    assert sorted(int(line["custom_id"]) for line in lines_of(out)) == list(range(400))


def test_rows_that_begin_alike_become_neighbours(tmp_path, out):
    prompts = [f"{'xyz'[number % 3] * 50} {number}" for number in range(9)]
    (tmp_path / "in").write_text("\n".join(request(prompt, prompt) for prompt in prompts))
    with ledger.opened(reading.requests(tmp_path / "in"), out, "model") as opened:
        assert "".join(row.custom_id[0] for row in opened.left()) == "xxxyyyzzz"


def prompts_in(tmp_path, data, template="{{{text}}}"):
    (tmp_path / "in.csv").write_bytes(data)
    rows = reading.table(tmp_path / "in.csv", template, None, None, {})
    return [row.fault or row.body["messages"][0]["content"] for row in rows]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ('id,text\n1,"a, b\n""c"""\n2,café {id}\n', "utf-8"),
        ('Text ;id\r\n"a, b\r\n""c""";1\r\n;\r\ncafé {id}\r\n', "utf-8-sig"),
        ('sep=;\nid;text\n1;"a, b\n""c"""\nid;text\n2;café {id};;\n', "utf-8"),
        ('Reviews, 2026\t\r\n\r\nid\ttext\r\n1\t"a, b\n""c"""\r\n2\tcafé {id}', "utf-16"),
        ('text\r"a, b\r""c"""\rcafé {id}\r', "utf-8"),
    ],
)
def test_a_table_is_read_as_spreadsheets_save_it(tmp_path, text, encoding):
    assert prompts_in(tmp_path, text.encode(encoding)) == ['{a, b\n"c"}', "{café {id}}"]


def test_a_cell_is_never_cut_short_or_invented(tmp_path):
    assert prompts_in(tmp_path, b"text\na, b; c\n") == ["{a, b; c}"]
    too_many, empty = prompts_in(tmp_path, b"id,text\n1,a, b\n2,\n")
    assert "more cells than the header" in too_many and "nothing under 'text'" in empty


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"id,review\n1,a\n", r"no column 'text'; its header seems to be \['id', 'review'\]"),
        (b"text,Text\n1,a\n", "several columns named 'text'"),
        (b'id,text\n1,a\n2,"b\n3,c\n', "row 3: a quotation mark"),
        (b"Text,\nid,text\n1,a\n", "the header may be row 1 or 2"),
        (b"PK\x03\x04", "save it as CSV"),
    ],
)
def test_a_table_that_cannot_be_read_is_refused(tmp_path, data, message):
    with pytest.raises(ValueError, match=message):
        prompts_in(tmp_path, data)
