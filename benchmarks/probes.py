"""Table 1 and the protocol, each timed as a whole command: python benchmarks/probes.py [probe] [explain]

Memory is the command's peak resident size. The status is 1 if a target is missed.
"""

import math
import os
import subprocess
import sys
import time

from measure import parser

TARGETS = {"probe": (600, 4.0), "explain": (300, math.inf)}  # seconds, GB
TINY = {
    "probe": ["--pairs=20", "--sites=fc"],
    "explain": ["--pairs=20", "--site=fc", "--levels=2", "--max_steps=1", "--remove=1"],
}


def measure(name, tiny):
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, "-m", "bimpala", name, "maze", *(TINY[name] if tiny else [])])
    _, status, usage = os.wait4(process.pid, 0)
    seconds, memory = time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e9
    most_seconds, most_memory = TARGETS[name]
    print(f"bimpala {name} maze: {seconds:.0f} s (target {most_seconds}), {memory:.2f} GB (target {most_memory})\n")
    return status == 0 and (tiny or (seconds < most_seconds and memory < most_memory))


if __name__ == "__main__":
    options = parser(__doc__)
    options.add_argument("commands", nargs="*", default=list(TARGETS))
    args = options.parse_args()
    met = [measure(name, args.tiny) for name in args.commands]
    sys.exit(not all(met))
