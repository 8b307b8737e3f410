"""The time of one behaviour query, against the training that it explains. Both are whole commands.

python benchmarks/behaviour.py
"""

import tempfile
from pathlib import Path

from measure import TINY_FIT, Job, parser, race

args = parser(__doc__).parse_args()
FIT = ["-m", "bimpala", "fit", "--config=corner", *(TINY_FIT if args.tiny else [])]
QUERY = ["--behaviour=corner", *(["--site=logits", "--top=1"] if args.tiny else [])]

with tempfile.TemporaryDirectory() as folder:
    run, again = Path(folder) / "run", Path(folder) / "again"
    race(Job(*FIT, "--run_dir", run))
    training, query = race(
        Job(*FIT, "--run_dir", again),
        Job("-m", "bimpala", "attribute", run, *QUERY),
    )
for name, job in {"training": training, "the query": query}.items():
    print(f"{name:10} {job.seconds:6.1f} s  {job.seconds / training.seconds:4.2f}×  {job.peak_gb:.2f} GB")
