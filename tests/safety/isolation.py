"""Runs the body of a test in a child process, so that a crash or a hang fails that test and no other."""

import asyncio
import faulthandler
import functools
import importlib
import inspect
import multiprocessing
import traceback

import pytest
from safety.kit import Kit

import llamaaddon

HANG_SECONDS = 180


class Child:
    """One process that serves many tests, and is replaced when it dies."""

    process = None

    def call(self, module, name, arguments):
        """Returns why the test failed, or None."""
        if self.process is None:
            spawn = multiprocessing.get_context("spawn")
            self.pipe, theirs = spawn.Pipe()
            self.process = spawn.Process(target=serve, args=(theirs,), daemon=True)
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


def serve(pipe):
    faulthandler.enable()
    while True:
        try:
            module, name, arguments = pipe.recv()
        except EOFError:
            return
        faulthandler.dump_traceback_later(HANG_SECONDS, exit=True)
        try:
            asyncio.run(run(getattr(importlib.import_module(module), name).__wrapped__, arguments))
            pipe.send(None)
        except BaseException as error:
            report = traceback.TracebackException.from_exception(error, limit=-3, capture_locals=True)
            pipe.send("\n".join(line[:300] for line in "".join(report.format()).splitlines()))
        faulthandler.cancel_dump_traceback_later()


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
