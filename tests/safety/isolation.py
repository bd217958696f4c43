"""Runs the body of a test in a child process, so that a crash or a hang fails that test and no other."""

import asyncio
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import reprlib
import traceback

import pytest
from safety.kit import Kit

import llamaaddon

HANG_SECONDS = 600


class Child:
    """One process that serves many tests, and is replaced when it dies."""

    process = None

    def call(self, module, name, arguments):
        """Returns why the test failed, or None."""
        if self.process is None:
            spawn = multiprocessing.get_context("spawn")
            self.pipe, theirs = spawn.Pipe()
            self.process = spawn.Process(target=serve, args=(theirs,), daemon=True)
            with pytest.MonkeyPatch.context() as patch:
                # NumPy's spinning threads would pass for work in `kit.started`.
                patch.setenv("OPENBLAS_NUM_THREADS", "1")
                self.process.start()
            theirs.close()
        self.pipe.send((module, name, arguments))
        try:
            return self.pipe.recv()
        except (EOFError, ConnectionError):
            return f"the process crashed or hung, with exit code {self.stop()}"

    def stop(self):
        process, self.process = self.process, None
        if process is not None:
            self.pipe.close()
            process.join()
            return process.exitcode


def isolated(test):
    """Make an `async` test run in the child. Its arguments are pickled, and `kit` is made there."""
    signature = inspect.signature(test)

    @functools.wraps(test)
    def delegate(child, **arguments):
        if failure := child.call(test.__module__, test.__name__, arguments):
            pytest.fail(failure, pytrace=False)

    names = {"child", "files", "tmp_path", *signature.parameters} - {"kit"}
    parameters = [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in sorted(names)]
    delegate.__signature__ = inspect.Signature(parameters)
    return delegate


def watch_for_a_hang():
    """End the child, with every thread's traceback, unless this is called again in time."""
    faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)


def serve(pipe):
    faulthandler.enable()
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        watch_for_a_hang()
        try:
            asyncio.run(run(getattr(importlib.import_module(module), name).__wrapped__, arguments))
            pipe.send(None)
        except BaseException as error:
            pipe.send(describe(error))
        faulthandler.cancel_dump_traceback_later()


def describe(error):
    """The traceback, and the local variables of the test and of its helpers."""
    lines = traceback.format_exception(error)
    for frame, _ in traceback.walk_tb(error.__traceback__):
        if frame.f_globals["__name__"].startswith("test_"):
            lines += [f"{name} = {reprlib.repr(value)}\n" for name, value in frame.f_locals.items()]
    return "".join(lines)


async def run(test, arguments):
    wanted = inspect.signature(test).parameters
    try:
        if "kit" in wanted:
            arguments["kit"] = await Kit.create(arguments["files"], arguments["tmp_path"])
        await test(**{name: arguments[name] for name in wanted})
        if "kit" in wanted:
            await arguments["kit"].check_usable()
    finally:
        llamaaddon.setLogger(None)
        await llamaaddon.dispose()
