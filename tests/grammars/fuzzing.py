"""Settings for property tests: quick and seeded, or with FUZZ_SECONDS=N, new seeds for so long."""

import functools
import inspect
import os
import time

from hypothesis import given, seed, settings


def fuzzed(strategy, examples):
    """Like `given`, for a test whose last argument is drawn. FUZZ_SEED picks the first seed."""

    def decorate(test):
        prepared = settings(max_examples=examples)(given(strategy)(test))
        if "FUZZ_SECONDS" not in os.environ:
            return prepared

        @functools.wraps(prepared)
        def for_longer(**fixtures):
            number = int(os.environ.get("FUZZ_SEED", "0"))
            end = time.monotonic() + float(os.environ["FUZZ_SECONDS"])
            while time.monotonic() < end:
                seed(number)(settings(max_examples=examples)(given(strategy)(test)))(**fixtures)
                number += 1

        for_longer.__dict__ = {"__signature__": inspect.signature(prepared)}
        return for_longer

    return decorate
