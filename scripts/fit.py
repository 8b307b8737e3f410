"""The same as `bimpala fit`."""

import sys

from bimpala.cli import main

if __name__ == "__main__":
    raise SystemExit(main(["fit", *sys.argv[1:]]))
