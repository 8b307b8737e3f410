"""Table 1 and the protocol, each timed as a whole command: python benchmarks/probes.py [probe] [explain]

Memory is the command's peak resident size.
"""

import os
import subprocess
import sys
import tempfile
import time

from measure import parser

OPTIONS = {"probe": [], "explain": ["--max_steps=200"]}
TINY = {
    "probe": ["--pairs=20", "--sites=fc"],
    "explain": ["--pairs=20", "--site=fc", "--levels=2", "--max_steps=1", "--remove=1"],
}


def measure(name, tiny):
    with tempfile.TemporaryDirectory() as out:
        options = TINY[name] if tiny else OPTIONS[name]
        start = time.perf_counter()
        process = subprocess.Popen([sys.executable, "-m", "bimpala", name, "maze", "--out", out, *options])
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - start
    if status:
        raise SystemExit(f"bimpala {name} failed")
    print(f"bimpala {name} maze {' '.join(options)}: {seconds:.0f} s, {usage.ru_maxrss * 1024 / 1e9:.2f} GB\n")


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("commands", nargs="*", default=list(OPTIONS))
    args = options.parse_args()
    for name in args.commands:
        measure(name, args.tiny)
