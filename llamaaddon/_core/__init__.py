"""One typed, blocking interface over the native classes, and the worker thread."""
