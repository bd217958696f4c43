"""The error for a model that has no exact conversion."""


class Unsupported(Exception):
    """Raised by the converters with the name of the feature, such as "RoPE scaling 'yarn'".

    It reaches the caller as a `ModelLoadError` that also names the model.
    """


class Uncovered(Unsupported):
    """A feature that our converters lack, and llama.cpp's may have. What those would ignore is not one."""


def require(setting: str, value: object, *supported: object) -> None:
    """Refuse a setting unless it has one of the `supported` values."""
    if value not in supported:
        raise Unsupported(f"{setting} {value!r}")
