"""How long an analysis of a saved agent takes to start, as a ratio of CPU time to that of importing torch.

python benchmarks/start_up.py
"""

import resource
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from measure import parser

import bimpala
from bimpala.envs import ProcGen
from bimpala.nn.origin import Origin


def cpu_seconds(*arguments):
    def used():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = used()
    subprocess.run([sys.executable, *map(str, arguments)], check=True, capture_output=True)
    return used() - before


def main():
    repeats = 1 if parser(__doc__).parse_args().tiny else 5
    torch_alone = []
    analysis = []
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "agent.safetensors")
        agent = bimpala.Agent(channels=16, hidden=32, stride=4)
        agent.origin = Origin(ProcGen(backgrounds=False).as_task(), 0)
        bimpala.save(agent, file)
        for repeat in range(repeats):
            torch_alone.append(cpu_seconds("-c", "import torch"))
            out = Path(folder, str(repeat))
            analysis.append(cpu_seconds("-m", "bimpala", "evaluate", file, "--levels=1", "--max_steps=4", "--out", out))
    baseline = statistics.median(torch_alone)
    seconds = statistics.median(analysis)
    print(f"import torch: {baseline:.2f} CPU-seconds")
    print(f"evaluate, of four steps in the maze without backgrounds: {seconds:.2f}, or {seconds / baseline:.2f} times")


if __name__ == "__main__":
    main()
