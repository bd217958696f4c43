"""The benchmark command runs, merges and publishes. Nothing here asserts a speed."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
from tiny_swa import write_swa_model

ROOT = Path(__file__).parents[1]


def benchmarks(*arguments, status=0):
    command = [sys.executable, "-m", "benchmarks", *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=600)
    assert done.returncode == status, done.stderr
    return done.stderr if status else done.stdout


@pytest.fixture
def quick(tmp_path):
    model = write_swa_model(tmp_path / "tiny.gguf", window=0)
    return ["--model", model, "--no-peers", "--threads=1", "--seconds=0"]


@pytest.mark.slow
def test_rows_are_measured_beside_the_bare_loop_merged_and_published(tmp_path, quick):
    earlier, later, page = tmp_path / "earlier.json", tmp_path / "later.json", tmp_path / "page.md"
    quick.append("--engine=kv_type=q8_0")
    assert "[records] left out" in benchmarks("streams", "records", *quick, "--results", earlier)
    benchmarks("greedy", "--rounds=1", *quick, "--results", later)

    rows = json.loads(earlier.read_bytes())["tables"]["tiny F32, `kv_type=q8_0`"]
    ours, bare = rows["streams"]["subjects"].values()
    assert ours["last_answer"]["tokens"] == bare["last_answer"]["tokens"] == 8 * 32
    assert (ours["settings"]["n_seq_max"], ours["settings"]["cache_type"]) == (8, "q8_0")
    ratios = [a / b for a, b in zip(ours["values"], bare["values"], strict=True)]
    assert rows["streams"]["targets"][0]["interval"] == pytest.approx([min(ratios), max(ratios)], rel=1e-4)

    page.write_text("Before\n<!-- benchmarks: start -->\nstale\n<!-- benchmarks: end -->\nAfter\n")
    for results in (earlier, later):
        benchmarks("--publish", results, "--report", page)
    text = page.read_text("utf-8")
    assert text.startswith("Before\n") and text.endswith("\nAfter\n") and "stale" not in text
    assert re.findall(r"^\| `(\w+)`", text, re.MULTILINE) == ["greedy", "streams"]
    assert re.search(r"\| One stream .* \| 1 \| [\d.]+ × bare loop \|", text)
    assert re.search(r"\| 8 streams of 32 tokens.* \| [\d.]+ \([\d.]+ to [\d.]+\) × bare loop \|", text)
    assert not re.search(r"Target|\bmet\b|missed|undecided|≥", text)

    later.write_text(json.dumps(json.loads(later.read_bytes()) | {"machine": "Another CPU"}))
    benchmarks("--publish", later, "--report", page)
    first, second = page.read_text("utf-8").split("Another CPU")
    assert "| One stream" in first and "| 8 streams" not in first
    assert "| 8 streams" in second and "| One stream" not in second


def test_one_command_writes_a_page_and_a_chart(tmp_path, quick):
    printed = benchmarks("prompt", *quick, "--rounds=1", "--report", tmp_path / "mine.md")
    text = (tmp_path / "mine.md").read_text("utf-8")
    assert "(mine.svg)" in text and "| 512-token prompt" in text
    words = "".join(ElementTree.parse(tmp_path / "mine.svg").getroot().itertext())
    assert all(word in words for word in ("tiny F32", "512-token prompt", "llamaaddon", "bare loop"))

    results = Path(re.search("Saving the run in (.*)", printed)[1])
    assert results.parent.name == "benchmarks" and results.parent != ROOT / "benchmarks"
    assert list(json.loads(results.read_bytes())["tables"]["tiny F32"]) == ["prompt"]
    results.unlink()


def test_publishing_a_row_leaves_every_other_figure_of_the_docs_standing(tmp_path):
    page, picture = (Path(shutil.copy(ROOT / f"docs/performance.{end}", tmp_path)) for end in ("md", "svg"))
    text, drawing, results = page.read_text("utf-8"), picture.read_bytes(), tmp_path / "run.json"
    results.write_text('{"tables": {}}')
    benchmarks("--publish", results, "--report", page)
    assert (page.read_text("utf-8"), picture.read_bytes()) == (text, drawing)

    title, machine = re.search(r"### (.*)\n[^#]*?\n\n(.*)\.\n\n```", text).groups()
    subjects = {"llamaaddon": {"subject": "llamaaddon", "median": 12345, "values": [12345]}}
    row = {"title": "New work", "unit": "tokens/s", "rounds": 1, "subjects": subjects, "targets": []}
    run = {"machine": machine, "options": "--model new.gguf", "tables": {title: {"greedy": row}}}
    results.write_text(json.dumps(run))
    benchmarks("--publish", results, "--report", page)
    published = page.read_text("utf-8")
    before, after = ({*re.findall(r"^\|.*", one, re.MULTILINE)} for one in (text, published))
    [removed], [added] = before - after, after - before
    assert removed.startswith("| `greedy` |") and added.startswith(
        "| `greedy` | New work (tokens/s) | 12,345 |"
    )
    assert "\npython -m benchmarks greedy --model new.gguf\n" in published
    assert published.count("benchmarks greedy") == text.count("benchmarks greedy")
    assert ">12,345<" in picture.read_text("utf-8")


def test_the_readme_has_the_figures_of_the_page(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.page import Page

    readme = Path(shutil.copy(ROOT / "README.md", tmp_path))
    Page(ROOT / "docs/performance.md").summarise(readme)
    assert readme.read_bytes() == (ROOT / "README.md").read_bytes()

    def row(*ratios):
        compared = [{"against": name, "opponent": name, "median": value} for name, value in ratios]
        targets = [each | {"difference": False, "interval": [1, 9]} for each in compared]
        return {"title": "Work", "unit": "tokens/s", "rounds": 6, "subjects": {}, "targets": targets}

    shapes = {"stream:gpt-oss": row(("ik_llama.cpp", 1.1), ("bare loop", 1.5))}
    tables = {"Mine": {"prompt": row(("bare loop", 2.5))}, "Shapes": shapes}
    tables["Mine, `mmap=True`"] = {"prompt": row(("bare loop", 7))}
    page, machine = (
        Page(tmp_path / "page.md"),
        "A CPU (family 1); built with AVX2; 2 threads on 2 cores, Linux",
    )
    page.publish({"machine": machine, "options": "--threads 2", "tables": tables})
    page.summarise(readme)
    block = readme.read_text("utf-8").split("<!-- benchmarks: ")[1]
    assert "**2 threads on 2 cores**. The CPU: A CPU (family 1)." in block
    assert re.findall(r"^\| (.*×.*)", block, re.MULTILINE) == [
        "Mine | 2.50 × |  |  |",
        "gpt-oss-20b, a few layers of random weights |  | 1.50 × |  |",
    ]


def test_a_page_that_is_no_report_is_refused_before_measuring(tmp_path):
    (page := tmp_path / "notes.md").write_text("My notes\n")
    assert "is not a report" in benchmarks("--model=absent.gguf", "--no-peers", "--report", page, status=1)
    assert page.read_text() == "My notes\n"


def test_figures_have_three_digits_and_no_stray_point(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.report import _number

    assert [*map(_number, (0.98, 3.5, 99.97, 1553.2))] == ["0.980", "3.50", "100", "1,553"]


def test_intervals_match_the_published_ranks_and_decide_targets(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.measuring import FASTEST_PEER, Target, judge, median_interval

    ranks = {5: None, 6: (1, 6), 9: (2, 8), 20: (6, 15), 100: (40, 61)}
    assert {count: median_interval(range(1, count + 1)) for count in ranks} == ranks
    values = {"llamaaddon": [10, 11, 12] * 2, "xllamacpp": [10] * 6, "llama-server": [5] * 6}
    assert [judge(Target(bound, FASTEST_PEER), values)["met"] for bound in (1, 1.2, 1.21)] == [
        True,
        None,
        False,
    ]
    assert [judge(Target(bound, at_most=True), values)["met"] for bound in (12, 10, 9.9)] == [
        True,
        None,
        False,
    ]


def test_a_rival_runs_with_the_quickest_tuning_that_it_accepts(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks import measuring, processes

    program = """if True:
        import json, sys
        seconds = {1: 9, 4: None, 16: 3, 64: 3.2}[json.loads(input())["batch"]] or sys.exit("refused")
        print("= {}", flush=True)
        for run, _ in enumerate(sys.stdin):
            unlucky = seconds == 3 and run == 1  # the first after the warm-up
            print("=", json.dumps({"seconds": seconds + 0.5 * unlucky}), flush=True)
    """
    pool = processes.Pool(SimpleNamespace(command=lambda _: [sys.executable, "-c", program]), {})
    rival = measuring.Contender(processes.Setup("onnxruntime", Path("model.onnx"), 1), {"do": "embed"})
    assert measuring._at_its_best(rival, pool).setup.tuning == (("batch", 16),)
    pool.keep_only()
    speeds = {"llamaaddon": [1, 1], "llama-server": [10, 12], "xllamacpp": [5, 9], "llama-cpp-python": [7, 7]}
    assert measuring._laggards(speeds) == {"llama-cpp-python"}


def test_intervals_are_of_each_rounds_ratio_or_difference_without_the_outliers(monkeypatch):
    monkeypatch.syspath_prepend(ROOT)
    from benchmarks.measuring import Target, judge

    values = {"ours": [2, 30, 8, 12, 50, 6, 40, 9, 1], "bare": [1, 10, 2, 4, 1, 3, 10, 3, 2]}
    ratio, difference = (judge(Target(2, "bare", difference=each), values) for each in (False, True))
    assert (ratio["median"], ratio["interval"], ratio["met"]) == (3, (2, 4), True)
    assert (difference["median"], difference["interval"], difference["met"]) == (6, (1, 30), None)
