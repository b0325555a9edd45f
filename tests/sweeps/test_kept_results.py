"""Which configurations of a named sweep share a result."""

import cmath
import dataclasses
import math
import subprocess
import sys
from collections import OrderedDict, defaultdict, namedtuple

import numpy as np
import pytest

import tpukit
from tests.scenes import small
from tpukit._runs.digests import digest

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


def holding(member):
    class Config:
        value = member

    return Config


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
            *(holding(each) for each in (np.float32, np.float16, math.sin, staticmethod(math.cos))),
            *(holding(property(lambda self, n=n: n)) for n in (1, 2)),
            *(dataclasses.make_dataclass("Made", [("a", int, n)]) for n in (1, 2)),
            *(namedtuple("Pair", fields)(1, 2) for fields in ("a b", "b a")),
            *(OrderedDict(a=1, b=2), OrderedDict(b=2, a=1), defaultdict(int), defaultdict(list)),
            *(math.tanh, cmath.tanh, np.tanh, math, "math"),
        ]

    digests = [digest(each) for each in values()]
    assert len(set(digests)) == len(digests)
    assert [digest(each) for each in values()] == digests


def test_a_changed_constant_of_a_function_in_a_configuration_is_pointed_out(cloud):
    def run(peak):
        exec(f"PEAK = {peak}\ndef schedule(): return PEAK", cell := {})
        configs = [{"rate": cell["schedule"]}, {"rate": float}]
        return tpukit.sweep(small(), lambda rate: rate(), configs, name="peak")

    assert run(0.1).result.tolist() == [0.1, 0]
    assert "outdated" not in run(0.1)
    with pytest.warns(tpukit.TpukitWarning, match="has changed since it gave 1 kept result"):
        assert run(0.5).outdated.tolist() == [True, False]


NOTEBOOK = """
import dataclasses, cloudpickle, flax.linen as nn, jax
from tpukit._runs.digests import digest

def local():
    @dataclasses.dataclass
    class Config:
        act: object = jax.nn.gelu

    class Net(nn.Module):
        width: int = 3

    return Config(), Net()

@jax.jit
def loss(x):
    return x + 1

EARLIER
shared = nn.Dense(3)
layers = [shared, shared], [nn.Dense(3), nn.Dense(3)]
values = [*local(), loss, nn.Dense(3), nn.Dense(4), *map(nn.Sequential, layers)]
digests = [digest(each) for each in values]
cloudpickle.dumps(values)
assert [digest(each) for each in values] == digests
assert len(set(digests)) == len(digests)
print(digests)
"""


@pytest.mark.needs("flax")
def test_models_and_jitted_functions_are_known_in_another_process(tmp_path):
    def printed(name, earlier):
        (tmp_path / name).write_text(NOTEBOOK.replace("EARLIER", earlier))
        return subprocess.check_output([sys.executable, tmp_path / name])

    assert printed("first.py", "") == printed("second.py", "nn.Dense(9)")


def test_a_plain_configuration_keeps_the_file_name_under_which_users_have_its_result():
    config = {"lr": 0.1, "layers": [64, 128], "name": "a"}
    assert digest(config) == "41d8b985cadac169480b99320f2e0fdb"
