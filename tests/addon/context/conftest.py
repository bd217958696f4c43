"""The tests here run on tiny models, in a child process."""

from safety.fixtures import child, files  # noqa: F401
