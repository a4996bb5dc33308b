"""The benchmarks are too long to run here, but they must not lose what they import."""

import subprocess
import sys

from helpers import ROOT


def test_every_benchmark_can_be_imported():
    # The fuzzer needs the benchmarks extra.
    names = sorted({path.stem for path in (ROOT / "benchmarks").glob("*.py")} - {"fuzz"})
    code = f"import {', '.join(names)}"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT / "benchmarks", check=True)
