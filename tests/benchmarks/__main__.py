"""Runs every benchmark, or those named: ``make bench ARGS="race guard"``."""

import compileall
import os
import platform
import subprocess
import sys
from pathlib import Path

every = sorted(
    path.stem.removeprefix("bench_") for path in Path(__file__).parent.glob("bench_*.py")
)
if unknown := set(sys.argv[1:]) - set(every):
    sys.exit(f"There is no benchmark {min(unknown)!r}, only: {', '.join(every)}")
print(
    platform.system(), platform.machine(), f"{os.cpu_count()} cores, Python", sys.version.split()[0]
)
# As an install does, and as the peers have it, even where Python is told to write no bytecode.
compileall.compile_dir(Path(__file__).parents[2] / "tpukit", quiet=1)
failed = False
for name in sys.argv[1:] or every:
    print(f"\n== {name}", flush=True)
    # A process each, so that none warms another. The tests' set-up keeps them on loopback.
    program = f"import tests.conftest, tests.benchmarks.bench_{name} as benchmark; benchmark.main()"
    failed |= subprocess.run([sys.executable, "-W", "ignore", "-c", program]).returncode != 0
sys.exit(failed)
