"""`python -m cubec`, which is the `cubec` command."""

import sys

from cubec.cli import main

if __name__ == "__main__":
    sys.exit(main())
