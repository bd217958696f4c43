"""What to tell a user who lacks one of the optional dependencies."""


def needs(feature: str, extra: str) -> str:
    """The command names the checkout, since no registry has this project."""
    return f'{feature} needs an extra: run `pip install ".[{extra}]"` in llamaaddon\'s checkout'
