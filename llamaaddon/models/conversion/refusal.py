"""The error for a model that has no exact conversion."""

import contextlib
import struct
from collections.abc import Iterator
from pathlib import Path

from llamaaddon.errors import ModelLoadError
from llamaaddon.models import files
from llamaaddon.models.cache import model_name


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


@contextlib.contextmanager
def explaining(source: Path) -> Iterator[None]:
    """Name the model in a refusal, and in whatever a malformed file makes a converter raise."""
    failure = f"cannot convert {model_name(source)}"
    try:
        yield
    except Unsupported as error:
        advice = "; use a published GGUF file" if source.is_dir() and not files.is_adapter(source) else ""
        raise ModelLoadError(f"{failure}: {error} is not supported{advice}") from None
    except KeyError as error:
        raise ModelLoadError(f"{failure}: its settings lack {error}") from error
    except ValueError as error:
        raise ModelLoadError(f"{failure}: {error}") from error
    except (TypeError, AttributeError, IndexError, ArithmeticError, RecursionError, struct.error) as error:
        raise ModelLoadError(f"{failure}: it is malformed ({error})") from error
