"""The time and memory of replay, against the training that it replays.

python benchmarks/replay.py
"""

import json
import tempfile
from pathlib import Path

from measure import PLAIN, TINY_FIT, Job, fit, parser, race

args = parser(__doc__).parse_args()
STEPS = 96 if args.tiny else 24 * 512
TRAINING = [
    PLAIN,
    *([*TINY_FIT, "--model.network.stride=8", "--data.passes=1"] if args.tiny else []),
    f"--total_steps={STEPS}",
    "--tape.every=4",
    "--recorder=null",
    "--held_out=null",
]
GATE = "--site=stage0.block0.gate"
QUESTIONS = {
    "a convolutional gate": [GATE],
    "the same, a third of the run": [GATE, f"--at={STEPS // 3}"],
    "an eigenvalue": ["--eigenvalue=0", "--action=left"],
    "the whole network": ["--site=network"],
    "the whole network, 16 frames": ["--site=network", "--level", *range(16)],
}
# The clock starts after the imports, as it does for training, and stops before any figure is drawn.
ASK = """
import json, pathlib, sys
from bimpala.analyses import answers
from bimpala.cli import main
answers.DRAWN_QUERIES = 0
pathlib.Path(sys.argv[1]).touch()
sys.exit(main(["attribute", *sys.argv[2:], "--replay", "--json"]))
"""

with tempfile.TemporaryDirectory() as folder:
    scratch = Path(folder)
    race(fit(scratch / "run", *TRAINING))
    marks = [scratch / str(i) for i in range(len(QUESTIONS))]
    asked = (
        Job("-c", ASK, mark, scratch / "run", *q, after=mark) for mark, q in zip(marks, QUESTIONS.values(), strict=True)
    )
    training, *jobs = race(fit(scratch / "again", *TRAINING), *asked)
print(f"{'training':30} {training.seconds:6.1f} s         {training.peak_gb:.2f} GB")
for name, job in zip(QUESTIONS, jobs, strict=True):
    residual = max(query["residual"] for query in json.loads(job.stdout)["queries"])
    ratio = job.seconds / training.seconds
    print(f"{name:30} {job.seconds:6.1f} s  {ratio:4.2f}×  {job.peak_gb:.2f} GB  largest residual {residual:.0e}")
