"""Time, memory and size of the report. The target for the bundled agent is under 5 minutes and 15 MB on two cores.

python benchmarks/report.py [AGENT [options of bimpala report]]
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import Job, race

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        job = Job("-m", "bimpala", "report", *sys.argv[1:] or ["maze"], "--json", "--out", Path(folder, "report.html"))
        race(job)
    report = json.loads(job.stdout)
    print(f"{job.seconds:.1f} s, {report['bytes'] / 1e6:.1f} MB, peak memory {job.peak_gb:.2f} GB")
    print(f"{report['frames']} steps, {report['training_frames']} training frames, {len(report['analyses'])} analyses")
