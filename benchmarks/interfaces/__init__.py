"""Every feature through every interface, beside the Engine: `python -m benchmarks.interfaces --help`."""
