"""Run ckptstore beside its peers, and print the results as Markdown."""

import argparse
import importlib
import json
import os
import subprocess
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path

from benchmarks.inputs import MODELS
from benchmarks.report import chart, tables

JOBS = ["averaging", "recording", "process", "memory", "listing", "commands", "comparing"]
JOBS += ["searching", "bucket", "gpu"]

parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
parser.add_argument("jobs", nargs="*", metavar="JOB", help=f"of {', '.join(JOBS)}; default all")
parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS))
parser.add_argument(
    "--scratch", type=Path, default="build", help="needs 35 GB, on the disk to test"
)
args = parser.parse_args()
if unknown := set(args.jobs) - set(JOBS):
    parser.error(f"there is no job {min(unknown)}")

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # time start-up as users meet it
results = args.scratch / "benchmarks"
results.mkdir(parents=True, exist_ok=True)
*earlier, job = args.jobs or JOBS
for other in earlier:  # in processes of their own, since TensorFlow never gives memory back
    command = [sys.executable, "-m", "benchmarks", other, "--scratch", args.scratch]
    subprocess.run([*command, "--models", *args.models], stdout=subprocess.DEVNULL, check=True)
rows = []
with tempfile.TemporaryDirectory(dir=args.scratch.resolve()) as scratch:
    for row in importlib.import_module(f"benchmarks.{job}").rows(Path(scratch), args.models):
        print(row.job, *row.cells(), sep=" | ", file=sys.stderr)
        rows.append(asdict(row))
        (results / f"{job}.json").write_text(json.dumps(rows))

# Jobs that were not run now keep their last results.
saved = [results / f"{job}.json" for job in JOBS]
latest = [row for path in saved if path.exists() for row in json.loads(path.read_text())]
(results / "benchmarks.svg").write_text(chart(latest))
print(tables(latest))
