"""What a call returns, and what becomes of a result that cannot be read."""

import re
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pandas as pd
import pytest

from tests.hosts.samples import samples
from tests.hosts.test_call import servers  # noqa: F401
from tpukit.errors import RemoteError


def test_arrays_and_frames_come_back_exactly_as_they_went(box):
    sent = samples()
    (got,) = box.workers(0).call(dict, sent)
    for name, value in sent.items():
        assert type(got[name]) is type(value)
        if isinstance(value, pd.DataFrame):
            pd.testing.assert_frame_equal(got[name], value, check_column_type=True)
            assert got[name].attrs == value.attrs
        elif isinstance(value, pd.Series):
            pd.testing.assert_series_equal(got[name], value)
        else:
            np.testing.assert_array_equal(got[name], value, strict=True)
    got["array"][0] = got["table"].loc[0, "loss"] = 1


def test_long_text_in_any_script_arrives_unchanged_and_is_sent_once(box):
    def work(first, *, second):
        return type(first), first is second, first

    text = "aé語\N{SNAKE}\udc80" * 250_000
    assert box.workers(0).call(work, text, second=text) == [(str, True, text)]


@pytest.mark.parametrize("has_ml_dtypes", [True, False])
def test_narrow_numbers_arrive_with_or_without_ml_dtypes(box, monkeypatch, has_ml_dtypes):
    def work():
        import jax.numpy as jnp

        numbers = jnp.array([[1.5, -2], [0, 6]])
        weights = numbers.astype("bfloat16")
        scalars = weights[0, 0], np.asarray(weights)[0, 0]
        return weights, *scalars, numbers.astype("float8_e4m3fn"), np.array([-3], jnp.int4)

    kinds = [ml_dtypes.bfloat16] * 3 + [ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    if not has_ml_dtypes:
        kinds = [np.float32] * 4 + [np.int8]
        monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    (got,) = box.workers(0).call(work)
    assert [each.dtype for each in got] == kinds
    square = [[1.5, -2], [0, 6]]
    assert [each.astype(float).tolist() for each in got] == [square, 1.5, 1.5, square, [-3]]
    assert [isinstance(each, np.ndarray) for each in got[1:3]] == [True, False]


def only_on_the_hosts():
    Path("only_there.py").write_text("class Model: pass")
    __import__("importlib").invalidate_caches()
    return __import__("only_there").Model(), np.ones(2, "bfloat16")


def test_a_result_that_cannot_be_read_is_kept_in_a_file_that_needs_no_tpukit(box, servers):  # noqa: F811
    box.call(lambda: ml_dtypes.__name__)
    with pytest.raises(RemoteError, match=r"The work is done.*only_there") as caught:
        box.call(only_on_the_hosts)
    path = Path(re.search(r"kept in (\S+\.pickle)", str(caught.value))[1])
    assert path.stat().st_mode & 0o777 == 0o600
    code = (
        "import pickle, sys; sys.modules['tpukit'] = None\n"
        "print([(type(a).__name__, b.tolist()) for a, b in pickle.load(open(sys.argv[1], 'rb'))])"
    )
    shown = subprocess.check_output([sys.executable, "-c", code, path], cwd=servers[0].home)
    assert shown.decode().strip() == str([("Model", [1.0, 1.0])] * 2)


def test_a_result_that_cannot_be_kept_either_says_both(box, home):
    class Odd:
        def __reduce__(self):
            return int, ([],)

    box.call(int)
    (home / "results").touch()
    with pytest.raises(RemoteError, match=r"(?s)The work is done.*could not be kept"):
        box.call(Odd)
