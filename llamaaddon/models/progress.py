"""A progress bar that shows only on a terminal."""

import contextlib
import sys
from collections.abc import Callable, Iterator


@contextlib.contextmanager
def progress(description: str, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield a function that advances a bar on stderr. A `total` of None shows only that work goes on."""
    if sys.stderr is None or not sys.stderr.isatty():
        yield lambda amount: None
        return

    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, redirect_stdout=False, redirect_stderr=False) as bar:
        printable = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in description)
        task = bar.add_task(escape(printable), total=total)
        yield lambda amount: bar.advance(task, amount)
