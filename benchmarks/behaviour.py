"""The time of one behaviour query, against the training that it explains. Both are whole commands.

python benchmarks/behaviour.py
"""

import tempfile
from pathlib import Path

from measure import Job, race

with tempfile.TemporaryDirectory() as folder:
    run, again = Path(folder) / "run", Path(folder) / "again"
    race(Job("-m", "bimpala", "fit", "--config=corner", "--run_dir", run))
    training, query = race(
        Job("-m", "bimpala", "fit", "--config=corner", "--run_dir", again),
        Job("-m", "bimpala", "attribute", run, "--behaviour=corner", "--by=level"),
    )
for name, job in {"training": training, "the query": query}.items():
    print(f"{name:10} {job.seconds:6.1f} s  {job.seconds / training.seconds:4.2f}×  {job.peak_gb:.2f} GB")
