"""Which configurations of a named sweep share a result."""

import cmath
import dataclasses
import math
from collections import OrderedDict, namedtuple

import numpy as np

import tpukit
from tests.scenes import small
from tpukit._runs.kept_results import digest

MODEL = """
class Model:
    size = SIZE
def init():
    return SIZE
"""


def module(name, size):
    exec(MODEL, names := {"__name__": name, "SIZE": size})
    return names


def made(width):
    @dataclasses.dataclass
    class Layer:
        depth: int = 2

        def size(self):
            return width

    return Layer


def test_classes_of_one_name_get_their_own_results(cloud):
    def sizes(*models):
        configs = [{"model": each["Model"]} for each in models]
        return tpukit.sweep(small(), lambda model: model.size, configs, name="m").result.tolist()

    gpt, llama = module("gpt", 1), module("llama", 70)
    assert sizes(gpt) == [1]
    assert sizes(llama, gpt) == [70, 1]


def test_a_name_does_not_use_up_an_iterator(cloud):
    configs = [{"layers": map(int, ["64", "128"])}]
    table = tpukit.sweep(small(), lambda layers: list(layers), configs, name="it")
    assert table.result[0] == [64, 128]


def test_values_that_only_look_alike_are_told_apart():
    def values():
        gpt, llama = module("gpt", 1), module("llama", 70)
        return [
            *(each for names in (gpt, llama) for each in (names["Model"](), names["init"])),
            *(each for kind in (made(1), made(2)) for each in (kind, kind(), kind(3))),
            *(namedtuple(name, "lr")(0.1) for name in ("Adam", "Sgd")),
            *([0.1], (0.1,), iter([0.1]), iter([0.2]), {"a": 1}, OrderedDict(a=1)),
            *(math.tanh, cmath.tanh, np.tanh, math, "math"),
        ]

    digests = [digest(each) for each in values()]
    assert len(set(digests)) == len(digests)
    assert [digest(each) for each in values()] == digests
