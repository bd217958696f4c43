"""Each module turns one protocol's requests into calls of an Engine, and writes its answers."""
