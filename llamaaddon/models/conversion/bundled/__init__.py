"""Runs llama.cpp's own converters, which need the `convert` extra. They are bundled at build time."""
