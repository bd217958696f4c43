"""Measure llamaaddon beside a bare C++ loop and the other bindings, on the CPU of an idle machine."""

import argparse
import json
import os
import platform
import re
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import llamaaddon
from benchmarks import report
from benchmarks.environments import BINDINGS, LLAMA_SERVER, ROOT, BenchmarkError, Environments, work_folder
from benchmarks.measuring import FEWEST_ROUNDS, measure
from benchmarks.page import Page
from benchmarks.processes import Message, Pool
from benchmarks.rows import ROWS
from benchmarks.workload import Workload
from llamaaddon.models import DEFAULT_MODEL

_GROUPS = {
    group: [name for name in ROWS if ROWS[name].group == group]
    for group in (row.group for row in ROWS.values())
}
_INSTALLED = (LLAMA_SERVER, *BINDINGS)  # for a report
_PAGE, _README = ROOT / "docs/performance.md", ROOT / "README.md"


def _parser() -> argparse.ArgumentParser:
    listing = [f"  {group:15}{' '.join(names)}" for group, names in _GROUPS.items()]
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="\n".join(["groups and their rows:", *listing]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", metavar="ROW", help="rows or groups; by default all, or `peers` for a report")
    add("-m", "--model", default=DEFAULT_MODEL, help="a GGUF file or a model name")
    add("--report", type=Path, metavar="PAGE", help="install the peers, measure, and write a page")
    add("--threads", type=int, default=llamaaddon.getMathCores())
    add("--seconds", type=float, default=25, help="a row's time cap, once it has its fewest rounds (25)")
    add("--rounds", type=int, default=FEWEST_ROUNDS, help="the fewest rounds (6, as an interval needs)")
    add("--scale", type=float, default=1, help="multiplies the numbers of tokens and texts")
    add("--engine", type=_option, action="append", default=[], metavar="KEY=VALUE", help="an Engine option")
    add("--ik", type=_server, metavar="BUILD", help="a build folder of ik_llama.cpp, or its llama-server")
    add("--gpu", type=_server, metavar="BUILD", help="a CUDA build of llama-server, for the group `gpu`")
    add("--no-peers", action="store_true", help="run only llamaaddon and the bare loop")
    add("--results", type=Path, metavar="FILE", help="where to save the run; by default in the cache")
    add("--install-peers", action="store_true", help="only install the missing peers")
    add("--publish", type=Path, metavar="FILE", help="only write a saved run to the docs, or to --report")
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
    features = (found := llamaaddon.probe())["cpu"]["features"]
    sets = ", ".join(one for one in features if re.match("AVX.|AMX|NEON|SVE|DOTPROD|MATMUL", one))
    text = f"{name}; llama.cpp built with {sets}; {threads} threads on {llamaaddon.getMathCores()} cores"
    gpus = [device["description"] for device in found["devices"] if device["kind"] == "gpu"]
    text = "; ".join([*gpus, text])
    policy = os.environ.get("OMP_WAIT_POLICY")
    return f"{text}, {platform.system()}" + (f", OMP_WAIT_POLICY={policy}" if policy else "")


def _repeating(options: argparse.Namespace) -> str:
    """The options that repeat the measurement, without this machine's paths."""
    model = Path(options.model).name if os.path.exists(options.model) else options.model
    words = ["--model", model, "--threads", str(options.threads)]
    for name in ("seconds", "rounds", "scale"):
        if getattr(options, name) != _parser().get_default(name):
            words += [f"--{name}", f"{getattr(options, name):g}"]
    words += [f"--engine={key}={value}" for key, value in options.engine]
    words += ["--no-peers"] * options.no_peers
    words += ["--ik", "BUILD"] * bool(options.ik)
    words += ["--gpu", "BUILD"] * bool(options.gpu)
    return shlex.join(words)


def _measure(options: argparse.Namespace, environments: Environments) -> Message:
    """The run, which is saved as each row ends. It has `tables` of rows, and the names of the `failed`."""
    chosen = {name for given in options.rows for name in _GROUPS.get(given, [given])}
    chosen = chosen or {name for name in ROWS if (ROWS[name].group == "gpu") == bool(options.gpu)}
    if not options.gpu and chosen.intersection(_GROUPS["gpu"]):
        raise BenchmarkError("the rows of the group `gpu` need --gpu")
    if unknown := chosen - set(ROWS):
        raise BenchmarkError(f"there is no row {', '.join(sorted(unknown))}; --help lists them")
    if not options.no_peers and (missing := [peer for peer in _INSTALLED if not environments.has(peer)]):
        print(f"Not installed, so left out: {', '.join(missing)}. See --install-peers.")
    if "OMP_WAIT_POLICY" in os.environ:
        print("OMP_WAIT_POLICY is set, which changes the speed of every subject that uses OpenMP.")
    results = options.results or work_folder() / f"run-{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}.json"
    print(f"Saving the run in {results}")

    workload = Workload(options.model, options.threads, options.scale)
    run: Message = {"machine": _machine(options.threads), "options": _repeating(options)}
    run |= {"tables": {}, "failed": []}
    pool = Pool(environments, dict(options.engine))
    try:
        for name, entry in ((name, entry) for name, entry in ROWS.items() if name in chosen):
            table = ", ".join([entry.table or workload.label, *(f"`{k}={v}`" for k, v in options.engine)])
            if entry.chats and not workload.can_chat:
                print(f"[{name}] left out: it needs a trained chat model")
                continue
            try:
                row = measure(entry.build(workload), pool, options.seconds, options.rounds)
            except (BenchmarkError, llamaaddon.LlamaError, ImportError, ValueError) as error:
                print(f"[{name}] failed: {error}", file=sys.stderr)
                pool.keep_only()
                run["failed"].append(name)
                continue
            print(f"[{name}] {report.summary(row)}", flush=True)
            run["tables"].setdefault(table, {})[name] = row
            results.write_text(json.dumps(run, indent=1))
    finally:
        pool.keep_only()
    return run


def _report(options: argparse.Namespace, environments: Environments) -> Message:
    Page(options.report)  # so that a wrong file is refused before the long work
    for peer in () if options.no_peers else _INSTALLED:
        try:
            environments.install_peers([peer])
        except BenchmarkError as error:
            print(f"{peer} could not be installed: {error}", file=sys.stderr)
    options.rows = options.rows or ["peers"]
    run = _measure(options, environments)
    _publish(run, options.report)
    return run


def _publish(run: Message, path: Path) -> None:
    if "tables" not in run:
        raise BenchmarkError("this file is not a saved run")
    (page := Page(path)).publish(run)
    print(f"Wrote {path}")
    if path.resolve() == _PAGE.resolve():
        page.summarise(_README)
        print(f"Wrote {_README}")


def _server(text: str) -> Path:
    given = Path(text).absolute()
    if not (program := given / "bin/llama-server" if given.is_dir() else given).is_file():
        raise argparse.ArgumentTypeError(f"there is no {program}")
    return program


def main() -> int:
    parser = _parser()
    options = parser.parse_intermixed_args()
    if min(options.threads, options.rounds, options.scale) <= 0:
        parser.error("--threads, --rounds and --scale must be above 0")
    use_peers = options.install_peers or not options.no_peers
    environments = Environments(work_folder() / "peers", use_peers, options.ik, options.gpu)
    try:
        if options.install_peers:
            environments.install_peers()
        elif options.publish:
            _publish(json.loads(options.publish.read_bytes()), options.report or _PAGE)
        elif (_report if options.report else _measure)(options, environments)["failed"]:
            return 1
    except (BenchmarkError, llamaaddon.LlamaError, OSError, ValueError) as error:
        parser.exit(1, f"error: {error}\n")
    except KeyboardInterrupt:
        return 130
    return 0


if __name__ == "__main__":
    sys.exit(main())
