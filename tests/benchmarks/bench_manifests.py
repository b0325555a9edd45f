"""How loading grows with a file, and how soon a file past a limit is refused.

Time is processor time, and the sizes take turns, so that a busy machine slows both alike.
"""

import contextlib
import gc
import statistics
import time

from tests.benchmarks.reporting import against
from tests.manifests.samples import POOL, RESERVATION, TPU, VM, joined
from tpukit import ManifestError, manifests

FEW, MANY = 400, 4000
ROUNDS = 5
PAST_A_LIMIT = {
    "size": "#" * 10_000_001 + "\n",
    "depth": "[" * 1_000_000,
    "alias expansion": "a0: &a0 [x]\n"
    + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(30)),
}


def _file(count):
    kinds = (RESERVATION, VM, POOL, TPU)
    return joined(*(kinds[n % 4].replace("  name: ", f"  name: n{n}-", 1) for n in range(count)))


def _seconds(text):
    gc.collect()
    started = time.process_time()
    with contextlib.suppress(ManifestError):
        manifests.load(text)
    return time.process_time() - started


def main():
    few, many = _file(FEW), _file(MANY)
    assert len(manifests.load(few)) == FEW
    rounds = [(_seconds(few), _seconds(many)) for _ in range(ROUNDS)]
    short, long = map(statistics.median, zip(*rounds, strict=True))
    print(f"{FEW} documents: {short:.3f} s; {MANY}: {long:.3f} s")
    against("ten times the documents", long / short, 12)
    for limit, text in PAST_A_LIMIT.items():
        refusal = statistics.median(_seconds(text) for _ in range(ROUNDS))
        against(f"refusal for {limit}, to loading {FEW} documents", refusal / short, 1)
