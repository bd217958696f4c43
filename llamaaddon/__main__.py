"""`python -m llamaaddon`."""

import sys

from llamaaddon.cli import main

if __name__ == "__main__":
    sys.exit(main())
