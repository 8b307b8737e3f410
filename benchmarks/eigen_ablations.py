"""The three default ablation studies, each timed as a whole command: python benchmarks/eigen_ablations.py

The status is 1 if one takes five minutes or more.
"""

import subprocess
import sys
import time

from measure import parser

STUDIES = (["--sites", "last"], [], ["--basis", "actions"])
TARGET_SECONDS = 300

if __name__ == "__main__":
    sizes = ["--levels=1", "--max_steps=1", "--keep=1"] if parser(__doc__).parse_args().tiny else []
    seconds = []
    for options in STUDIES:
        command, start = ["bimpala", "ablate", "maze", *options, *sizes], time.perf_counter()
        subprocess.run([sys.executable, "-m", *command], check=True)
        seconds.append(time.perf_counter() - start)
        print(f"{' '.join(command)}: {seconds[-1]:.0f} s (target {TARGET_SECONDS} s)\n", flush=True)
    sys.exit(max(seconds) >= TARGET_SECONDS)
