"""Plain Python that the native layer calls. Nothing here imports that layer."""
