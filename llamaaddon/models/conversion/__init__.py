"""Writes GGUF files. `converters` is the way in."""
