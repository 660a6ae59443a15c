"""Check the CUDA backend on a machine that has a GPU: python benchmarks/gpu_check.py

It runs the GPU tests and the conformance kit, then times three models at batch 1 beside PyTorch and, if that is
installed, ONNX Runtime's CUDA provider. It needs the extras `cuda` and `test` and a CUDA build of PyTorch, but no
network. Whatever is not done after 7.5 minutes is stopped and reported as such. The exit status is 1 if a check fails,
or if clika gives no result or a wrong one.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from rich.console import Console
from rich.table import Table

ROOT = Path(__file__).parents[1]
MODELS = ("minilm", "resnet50", "decoder")
ENGINES = ("clika", "clika-tf32", "torch-eager", "torch-compiled", "onnxruntime")
TOLERANCES = {"clika": 3e-4, "clika-tf32": 3e-2}
#: The conformance cases by their first letter, so that several processes can compile at once.
SHARDS = ("a", "b-c", "d-l", "m-q", "r", "s-z")
WITHOUT_A_GPU = ("double", "host_code", "without_a_gpu", "conformance")
#: The share of the time after which the checks are stopped, to leave the timings a quiet GPU.
CHECKS_SHARE = 0.7


class Job:
    """A process whose output goes to a file, which is kept if it fails."""

    def __init__(self, folder, name, *arguments):
        self.log = folder / f"{name}.log"
        with self.log.open("w") as log:
            command = [sys.executable, *map(str, arguments)]
            self.process = subprocess.Popen(command, cwd=ROOT, stdin=subprocess.PIPE, stdout=log, stderr=log)

    def finish(self, deadline):
        """None if it succeeded, or else what went wrong."""
        try:
            self.process.communicate(timeout=max(deadline - time.monotonic(), 0.1))
        except subprocess.TimeoutExpired:
            self.process.kill()
            self.process.wait()
            return f"out of time, see {self.log}"
        return f"FAILED, see {self.log}" if self.process.returncode else None


def start_checks(folder, device):
    backend = device.partition(":")[0]
    tests = ["tests/gpu", f"tests/{backend}", "-k", f"{backend} and not ({' or '.join(WITHOUT_A_GPU)})"]
    marks = "" if backend == "cuda" else "not slow and not exhaustive"
    jobs = {"tests": Job(folder, "tests", "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", marks, *tests)}
    for shard in SHARDS:
        cases = ["--suite", "contract", "--suite", "field", "--suite", "node", "--only", f"/[{shard}]"]
        options = ["--device", device, *cases, "--json", folder / f"{shard}.json"]
        jobs[shard] = Job(folder, f"conformance-{shard}", "-m", "clika_core", "conformance", *options)
    return jobs


def finish_checks(folder, jobs, deadline):
    problems = {name: job.finish(deadline) for name, job in jobs.items()}
    print("tests:", problems.pop("tests") or jobs["tests"].log.read_text().splitlines()[-1])
    reports = [json.loads(path.read_text()) for shard in SHARDS if (path := folder / f"{shard}.json").exists()]
    outcomes = Counter(result["outcome"] for report in reports for result in report["results"])
    verdict = "; ".join(filter(None, problems.values())) or "all as the known gaps say"
    print("conformance:", *(f"{count} {outcome}," for outcome, count in outcomes.most_common()), verdict)
    return all(job.process.returncode == 0 for job in jobs.values())


def time_engines(folder, engines, deadline):
    """Each has prepared its models meanwhile. One at a time, they are told to start by the end of their input."""
    while time.monotonic() < deadline - 15 * len(engines) and any(
        job.process.poll() is None and not (folder / f"{name}.ready").exists() for name, job in engines.items()
    ):
        time.sleep(0.2)
    figures = {}
    for position, (name, job) in enumerate(engines.items()):
        if problem := job.finish(deadline - 5 * (len(engines) - 1 - position)):
            print(f"{name}: {problem}")
        path = folder / f"{name}.json"
        figures[name] = json.loads(path.read_text()) if path.exists() else {}
    return figures


def show(figures, models):
    table = Table("ms at batch 1", *ENGINES, "eager / clika", "clika's error", box=None)
    for model in models:
        row = {name: figures[name].get(model) for name in ENGINES}
        ours, eager = row["clika"], row["torch-eager"]
        times = (f"{entry['ms']:.3f}" if entry else "-" for entry in row.values())
        ratio = f"{eager['ms'] / ours['ms']:.2f}x" if ours and eager else "-"
        table.add_row(model, *times, ratio, f"{ours['error']:.0e}" if ours else "-")
    Console(width=120).print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cuda", help="beside any other backend, the peers run on the CPU")
    parser.add_argument("--seconds", type=float, default=450)
    parser.add_argument("--models", nargs="+", default=MODELS, choices=MODELS)
    parser.add_argument("--no-checks", action="store_true", help="only time the models")
    arguments, start = parser.parse_args(), time.monotonic()

    import clika_core as clika

    try:
        with clika.OnnxModel.open(ROOT / "clika_core/_cli/data/digits.onnx").compile() as graph:
            print(graph.to(arguments.device).device.description)
    except clika.ClikaError as error:
        return str(error)
    folder = Path(tempfile.mkdtemp(prefix="clika-gpu-check-"))
    os.environ["CLIKA_CACHE_DIR"] = str(folder / "cache")
    worker = [Path(__file__).with_name("gpu_engines.py"), folder, arguments.device]
    engines = {name: Job(folder, name, *worker, name, *arguments.models) for name in ENGINES}
    deadline = start + CHECKS_SHARE * arguments.seconds
    passed = arguments.no_checks or finish_checks(folder, start_checks(folder, arguments.device), deadline)
    figures = time_engines(folder, engines, start + arguments.seconds)
    show(figures, arguments.models)
    errors = [(figures[name].get(model), bound) for name, bound in TOLERANCES.items() for model in arguments.models]
    return 0 if passed and all(entry and entry["error"] <= bound for entry, bound in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
