"""llamaaddon beside a bare C++ loop and the other bindings. Run `python -m benchmarks --help`."""
