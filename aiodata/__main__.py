"""`python -m aiodata`."""

import sys

from aiodata.cli import main

if __name__ == "__main__":
    sys.exit(main())
