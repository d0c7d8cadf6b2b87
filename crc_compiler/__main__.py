"""`python -m crc_compiler` is `crc`."""

import sys

from crc_compiler.cli import main

if __name__ == "__main__":
    sys.exit(main())
