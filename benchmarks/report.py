"""Time, memory and size of the report.

python benchmarks/report.py [AGENT [options of bimpala report]]
"""

import json
import tempfile
from pathlib import Path

from measure import Job, parser, race

if __name__ == "__main__":
    args, words = parser(__doc__).parse_known_args()
    words = [*(words or ["maze"]), *(["--level=1", "--max_steps=1"] if args.tiny else [])]
    with tempfile.TemporaryDirectory() as folder:
        job = Job("-m", "bimpala", "report", *words, "--json", "--out", Path(folder, "report.html"))
        race(job)
    report = json.loads(job.stdout)
    print(f"{job.seconds:.1f} s, {report['bytes'] / 1e6:.1f} MB, peak memory {job.peak_gb:.2f} GB")
    print(f"{report['frames']} steps, {report['training_frames']} training frames, {len(report['analyses'])} analyses")
