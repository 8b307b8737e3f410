"""Time, memory and size of the report. The target for the bundled agent is under 5 minutes and 15 MB on two cores.

python benchmarks/report.py [AGENT] [options of bimpala report, such as --complete]
"""

import json
import sys
import tempfile
from pathlib import Path

from measure import measure

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        result = measure(
            "-m", "bimpala", "report", *sys.argv[1:] or ["maze"], "--json", "--out", Path(folder, "r.html")
        )
    report = json.loads(result.stdout)
    print(f"{result.seconds:.1f} s, {report['bytes'] / 1e6:.1f} MB, peak memory {result.peak_gb:.2f} GB")
    print(f"{report['frames']} steps, {report['training_frames']} training frames, {len(report['analyses'])} analyses")
