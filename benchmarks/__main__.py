"""Measure llamaaddon beside a bare C++ loop and the other bindings, on the CPU of an idle machine."""

import argparse
import json
import os
import platform
import re
import shlex
import sys
import textwrap
from pathlib import Path
from typing import Any

import llamaaddon
from benchmarks import report
from benchmarks.environments import BINDINGS, LLAMA_SERVER, ROOT, BenchmarkError, Environments, work_folder
from benchmarks.measuring import FEWEST_ROUNDS, measure
from benchmarks.processes import Pool
from benchmarks.rows import ROWS
from benchmarks.workload import Workload
from llamaaddon.models import DEFAULT_MODEL

_GROUPS = {
    group: [name for name in ROWS if ROWS[name].group == group]
    for group in (row.group for row in ROWS.values())
}
_INSTALLED = (LLAMA_SERVER, *BINDINGS)  # for a report
_RESULTS = ROOT / "benchmarks/results.json"
_PAGE = ROOT / "docs/performance.md"


def _parser() -> argparse.ArgumentParser:
    listing = [
        textwrap.fill(" ".join(names), 100, initial_indent=f"  {group:13}", subsequent_indent=" " * 15)
        for group, names in _GROUPS.items()
    ]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and their rows:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows or groups; by default all, or `peers` for a report")
    add("-m", "--model", default=DEFAULT_MODEL, help="a GGUF file, a model name, or random-1b")
    add(
        "--report",
        type=Path,
        metavar="PAGE",
        help="install the peers, measure, and write a page and a chart",
    )
    add("--threads", type=int, default=llamaaddon.getMathCores())
    add("--seconds", type=float, default=25, help="a row's time cap, once it has its fewest rounds (25)")
    add(
        "--rounds",
        type=int,
        default=FEWEST_ROUNDS,
        help="the fewest rounds; an interval needs the default, 6",
    )
    add("--scale", type=float, default=1, help="multiplies the numbers of tokens, texts and requests")
    add("--engine", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an Engine option")
    add("--peers", type=Path, metavar="FOLDER", help="holds the peers' environments; by default in the cache")
    add("--ik", type=Path, metavar="BUILD", help="a build folder of ik_llama.cpp, or its llama-server")
    add("--no-peers", action="store_true", help="run only llamaaddon and the bare loop")
    add(
        "--portable", type=Path, metavar="PYTHON", help="an interpreter that has the portable wheel installed"
    )
    add(
        "--results", type=Path, metavar="FILE", help="by default benchmarks/results.json, or none when tuning"
    )
    add("--install-peers", action="store_true", help="only install the missing peers")
    add("--publish", type=Path, nargs="?", const=_PAGE, metavar="PAGE", help="only render the saved results")
    return parser


def _option(text: str) -> tuple[str, Any]:
    key, equals, value = text.partition("=")
    if not equals or key in ("threads", "gpu_layers", "devices", "rpc"):
        raise argparse.ArgumentTypeError(
            "give KEY=VALUE, and no thread or device option: all subjects share those"
        )
    try:
        return key, json.loads(value.lower())
    except ValueError:
        return key, value


def _machine(threads: int) -> str:
    cpuinfo = Path("/proc/cpuinfo")
    names = re.findall(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else []
    family = re.findall(r"cpu family\s*: (.*)\nmodel\s*: (.*)", cpuinfo.read_text()) if names else []
    name = "{} (family {}, model {})".format(names[0], *family[0]) if family else platform.machine()
    features = llamaaddon.probe()["cpu"]["features"]
    sets = ", ".join(one for one in features if re.match("AVX.|AMX|NEON|SVE|DOTPROD|MATMUL", one))
    text = f"{name}; llama.cpp built with {sets}; {threads} threads on {llamaaddon.getMathCores()} cores"
    policy = os.environ.get("OMP_WAIT_POLICY")
    return f"{text}, {platform.system()}" + (f", OMP_WAIT_POLICY={policy}" if policy else "")


def _command(options: argparse.Namespace) -> str:
    """What repeats the measurement, without this machine's paths."""
    model = Path(options.model).name if os.path.exists(options.model) else options.model
    words = [*options.rows, "--model", model, "--threads", str(options.threads)]
    for name in ("seconds", "rounds", "scale"):
        if getattr(options, name) != _parser().get_default(name):
            words += [f"--{name}", f"{getattr(options, name):g}"]
    words += [f"--engine={key}={value}" for key, value in options.engine]
    words += ["--portable", "PYTHON"] * bool(options.portable) + ["--no-peers"] * options.no_peers
    words += ["--ik", "BUILD"] * bool(options.ik)
    return f"python -m benchmarks {shlex.join(words)}"


def _run(options: argparse.Namespace, environments: Environments) -> bool:
    """Measure the chosen rows, saving each as it ends. Returns whether none failed to run."""
    chosen = {name for given in options.rows for name in _GROUPS.get(given, [given])} or set(ROWS)
    if unknown := chosen - set(ROWS):
        raise BenchmarkError(f"there is no row {', '.join(sorted(unknown))}; --help lists them")
    # Runs that try things out must not replace the figures that get published.
    tuning = options.engine or options.no_peers or options.scale != 1 or options.rounds < FEWEST_ROUNDS
    results = options.results or (None if tuning else _RESULTS)
    if results:
        report.load(results)
    if not options.no_peers and (missing := [peer for peer in _INSTALLED if not environments.has(peer)]):
        print(f"Not installed, so left out: {', '.join(missing)}. See --install-peers.")
    if "OMP_WAIT_POLICY" in os.environ:
        print("OMP_WAIT_POLICY is set, which changes the speed of every subject that uses OpenMP.")

    workload = Workload(options.model, options.threads, options.scale)
    pool = Pool(environments, dict(options.engine))
    complete = True
    try:
        for name, entry in ((name, entry) for name, entry in ROWS.items() if name in chosen):
            table = ", ".join([entry.table or workload.label, *(f"`{k}={v}`" for k, v in options.engine)])
            if not environments.has(entry.needs) or (entry.chats and not workload.can_chat):
                print(f"[{name}] left out: it needs {'a trained chat model' if entry.chats else entry.needs}")
                continue
            try:
                row = measure(entry.build(workload), pool, options.seconds, options.rounds)
            except (BenchmarkError, ValueError) as error:
                print(f"[{name}] failed: {error}", file=sys.stderr)
                pool.keep_only()
                complete = False
                continue
            print(f"[{name}] {report.summary(row)}", flush=True)
            if results:
                row |= {"machine": _machine(options.threads), "command": _command(options)}
                report.save(results, table, name, row)
    finally:
        pool.keep_only()
    return complete


def _report(options: argparse.Namespace, environments: Environments) -> bool:
    """A page of its own, with its chart and its results beside it."""
    page = options.report
    if page.suffix != ".md" or not page.parent.is_dir():
        raise BenchmarkError(f"the report must be a .md file in a folder that exists, not {page}")
    if page.exists() and report.START not in page.read_text("utf-8"):
        raise BenchmarkError(f"{page} exists, and is not a report")
    for peer in () if options.no_peers else _INSTALLED:
        try:
            environments.install_peers([peer])
        except BenchmarkError as error:
            print(f"{peer} could not be installed: {error}", file=sys.stderr)
    options.rows, options.results = options.rows or ["peers"], options.results or page.with_suffix(".json")
    complete = _run(options, environments)
    if not page.exists():
        page.write_text(f"{report.START}\n{report.END}\n", "utf-8")
    report.publish(report.load(options.results), page)
    print(f"Wrote {page}")
    return complete


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    if min(options.threads, options.rounds, options.scale) <= 0:
        parser.error("--threads, --rounds and --scale must be above 0")
    peers = (options.peers or work_folder() / "peers").absolute()
    fork = options.ik and (options.ik / "bin/llama-server" if options.ik.is_dir() else options.ik).absolute()
    if fork and not fork.is_file():
        parser.error(f"--ik: there is no {fork}")
    environments = Environments(peers, options.portable, options.install_peers or not options.no_peers, fork)
    try:
        if options.install_peers:
            environments.install_peers()
        elif options.publish:
            if not (tables := report.load(options.results or _RESULTS)):
                raise BenchmarkError(f"there are no results in {options.results or _RESULTS}")
            report.publish(tables, options.publish)
        elif not (_report if options.report else _run)(options, environments):
            return 1
    except (BenchmarkError, llamaaddon.LlamaError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
