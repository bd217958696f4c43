"""`llamaaddon probe`: what this machine offers, and whether a model fits."""

from __future__ import annotations

import argparse
import json
from collections.abc import Iterator, Sequence

from llamaaddon.cli import common, terminal
from llamaaddon.devices import probe
from llamaaddon.types import EngineEstimate, MemoryAmount, Probe


def add_commands(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    """Add the `probe` command."""
    parser = commands.add_parser(
        "probe",
        help="show the devices and back ends, and whether a model fits",
        description="Show the CPU, memory and devices, and why each GPU back end is or is not in use. "
        "With -m, also estimate what `serve` will take with the same flags, without loading the model.",
    )
    parser.add_argument("--json", action="store_true", help="print JSON, with sizes in bytes")
    common.add_memory_flags(common.add_engine_flags(parser, None))
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> None:
    if args.model is None and args.context_size is not None:
        raise ValueError("--context-size needs a model: add -m MODEL")
    report = probe(args.rpc or [])
    estimate = None if args.model is None else common.engine_from(args, cap_context_size=True).estimate()
    if args.json:
        print(json.dumps(report if estimate is None else {**report, "estimate": estimate}, indent=2))
        return
    lines = [*_machine_lines(report), *([] if estimate is None else ["", *_estimate_lines(estimate)])]
    terminal.write("\n".join(lines) + "\n")  # a worker chooses its devices' descriptions


def _machine_lines(report: Probe) -> Iterator[str]:
    cpu = report["cpu"]
    variant = f", variant {cpu['variant']}" if cpu["variant"] else ""
    yield from _table(
        [
            ("llama.cpp", report["llama_cpp"]),
            ("CPU", f"{cpu['cores']} cores, {cpu['logical_cores']} logical{variant}"),
            ("Features", " ".join(cpu["features"])),
            ("Kernels", f"{report['kernels']['name']} ({report['kernels']['reason']})"),
            ("RAM", _amount(report["memory"])),
            ("Swap", _amount(report["swap"])),
        ]
    )
    yield ""
    devices = [(d["name"], d["kind"], d["backend"], _amount(d), d["description"]) for d in report["devices"]]
    yield from _table([("Device", "Kind", "Back end", "Memory", "Description"), *devices])
    yield ""
    backends = [(name, state["status"], state["detail"]) for name, state in report["backends"].items()]
    yield from _table([("Back end", "Status", "Detail"), *backends])


def _estimate_lines(estimate: EngineEstimate) -> Iterator[str]:
    rows = [
        (name, *map(_size, (use["weights"], use["cache"], use["compute"], use["total"], use["free"])))
        for name, use in estimate["devices"].items()
    ]
    yield from _table([("Device", "Weights", "Cache", "Compute", "Total", "Free"), *rows])
    verdict = "fits" if estimate["fits"] else "does not fit"
    layers = f"{estimate['offloaded_layers']} of {estimate['layers']} layers offloaded"
    layers += f", {estimate['cpu_experts']} of them without their experts" * bool(estimate["cpu_experts"])
    size, cells, parked = estimate["context_size"], estimate["cells"], _size(estimate["cache_ram"])
    yield f"A request has room for {size:,} tokens, and all together for {cells:,}."
    yield f"On the CPU the cache takes memory as it fills. Parked conversations take up to {parked} more."
    yield f"The model {verdict}: {_size(estimate['total'])} in all, with {layers}."


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    """Plain aligned columns, never wrapped, so that a command or a loader's message can be copied."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _amount(amount: MemoryAmount) -> str:
    return f"{_size(amount['free'])} free of {_size(amount['total'])}" if amount["total"] else "none"


def _size(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{size / 2**20:.0f} MiB"
