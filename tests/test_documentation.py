"""Runs the Python in the README, the docs and the examples, and follows their links."""

import re
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
from support import run_python

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = sorted((ROOT / "docs").glob("*.md"))  # all but the generated reference and the contributors' pages
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)
FENCED = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)

# A page's blocks are one program, which may await at its top level.
RUN_PAGE = """
    import ast, asyncio, inspect, sys
    code = compile(sys.argv[1], "page", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT)
    pending = eval(code, vars(sys.modules["__main__"]))
    if inspect.iscoroutine(pending):
        asyncio.run(pending)
"""


@pytest.mark.parametrize(
    "page", [p for p in PAGES if BLOCK.search(p.read_text("utf-8"))], ids=lambda p: p.name
)
def test_the_code_on_a_page_runs(page, tmp_path):
    done = run_python(RUN_PAGE, "\n".join(BLOCK.findall(page.read_text("utf-8"))), cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr


def test_the_first_example_of_the_readme_is_a_whole_file(tmp_path):
    (tmp_path / "hello.py").write_text(BLOCK.search(PAGES[0].read_text("utf-8"))[1], "utf-8")
    done = subprocess.run([sys.executable, "hello.py"], capture_output=True, cwd=tmp_path, timeout=600)
    assert done.returncode == 0, done.stderr
    assert b"Paris" in done.stdout


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("generate", r"(?i)red|blue"),
        (
            "continuous_batching",
            r"(?s)(?=.*France is Paris)(?=.*three, four)(?=.*is cold).*sequence 1 is full",
        ),
        ("grammar", r"'coastal': (True|False)}\n'19\d\d'"),
        ("classify", r"Positive .*wonderful.*\nNegative .*Terrible.*\nUnsure "),
        ("gpu_probe", r"CPU|GPU"),
    ],
)
def test_an_example_runs(name, expected):
    done = run_python(
        "import runpy, sys; runpy.run_path(sys.argv.pop(), run_name='__main__')", ROOT / f"examples/{name}.py"
    )
    assert (done.returncode, done.stderr) == (0, "")
    assert re.search(expected, done.stdout)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(text):
    """As GitHub makes them from headings: a repeated one gets a number."""
    seen = Counter()
    for heading in re.findall(r"^#+ +(.*)", text, re.MULTILINE):
        name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
        yield f"{name}-{seen[name]}" if seen[name] else name
        seen[name] += 1


def test_anchors_are_made_as_on_github():
    text = "# Will it fit?\nText\n## Format, version 1\n## `top_k` and min-p\n### Will it fit"
    assert list(anchors(text)) == ["will-it-fit", "format-version-1", "top_k-and-min-p", "will-it-fit-1"]


def test_every_link_leads_to_a_file_and_its_heading():
    broken = []
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for link in re.findall(r"\]\((?!https?:)([^)\s]+)[^)]*\)", prose(page)):
            name, _, anchor = link.partition("#")
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(prose(target))):
                broken.append(f"{page.name} links to {link}")
    assert broken == []


def test_the_index_lists_every_page():
    index = ROOT / "docs/index.md"
    listed = {index.parent / link for link in re.findall(r"\]\(([^)#]+)", prose(index))}
    assert set(PAGES[1:]) - listed == {index}


def test_every_page_that_the_source_names_exists():
    folders, suffixes = ("benchmarks", "llamaaddon", "src", "tools"), (".py", ".pyx", ".cpp", ".hpp")
    files = [file for folder in folders for file in (ROOT / folder).rglob("*") if file.suffix in suffixes]
    named = {name for file in files for name in re.findall(r"docs/[\w/-]+\.md", file.read_text("utf-8"))}
    assert named and [name for name in named if not (ROOT / name).exists()] == []


def test_the_guides_stay_under_18000_words():
    """Code and tables count. The bars of a table and other bare punctuation do not."""
    words = {page.name: len(re.findall(r"\S*\w\S*", page.read_text("utf-8"))) for page in GUIDES}
    assert sum(words.values()) < 18_000, words
