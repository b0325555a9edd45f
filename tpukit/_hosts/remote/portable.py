"""Pickles that other versions of NumPy and pandas can read, and reading them. Both ends use it.

The pickles of NumPy and pandas name private functions that change between versions. Values that are
known to differ are sent as plain parts, and rebuilt with the reader's public constructors.
"""

from __future__ import annotations

import contextlib
import datetime
import importlib
import importlib.util
import io
import math
import pickle
import sys
from collections.abc import Sequence
from typing import Any

_load = importlib.import_module


class IncompleteArray(Exception):
    """Not every host returned its part of an array."""


def reduce(value: Any) -> Any:
    """What ``__reduce__`` should give, or None if the value's own will do."""
    numpy, pandas = sys.modules.get("numpy"), sys.modules.get("pandas")
    if numpy and (type(value) is numpy.ndarray or isinstance(value, numpy.generic)):
        return _reduce_array(numpy, value)
    if pandas and str(type(value).__module__).partition(".")[0] == "pandas":
        return _reduce_pandas(pandas, value)
    return None


def _reduce_array(numpy: Any, array: Any) -> Any:
    dtype = array.dtype
    if dtype.type.__module__ == "ml_dtypes" and dtype.itemsize <= 2:
        bits, values = numpy.asarray(array).view(f"u{dtype.itemsize}"), None
        if dtype.name != "bfloat16":
            values = numpy.arange(256**dtype.itemsize, dtype=bits.dtype).view(dtype)
            with numpy.errstate(all="ignore"):
                values = values.astype("int8" if "int" in dtype.name else "float32")
        sent = bits if bits.flags.writeable else _Writable(bits)
        return _narrow_array, (dtype.name, sent, values, isinstance(array, numpy.generic))
    # Since NumPy 2.3, protocol 5 has a new form for other layouts.
    return None if array.flags.forc else array.__reduce_ex__(4)


class _Writable:
    """Pickles a read-only view, as of a JAX array, so that the reader can write to its copy."""

    def __init__(self, array: Any) -> None:
        self._array = array

    def __reduce__(self) -> Any:
        return self._array.__reduce_ex__(4)


def _narrow_array(name: str, bits: Any, values: Any, is_scalar: bool) -> Any:
    """Rebuild an ml_dtypes array, as float32 or int8 if ml_dtypes is missing.

    `values` holds the number for each bit pattern.
    """
    try:
        array = bits.view(getattr(_load("ml_dtypes"), name))
    except (ImportError, AttributeError):
        if values is None:
            wide = bits.astype("uint32")
            wide <<= _load("numpy").uint32(16)
            array = wide.view("float32")
        else:
            array = _load("numpy").asarray(values[bits])
    return array[()] if is_scalar else array


def _reduce_pandas(pandas: Any, value: Any) -> Any:
    kind, arrays = type(value), pandas.arrays
    if value is pandas.NaT:
        return pandas.Timestamp, ("NaT",)
    if kind is pandas.StringDtype:
        return _string_dtype, (value.storage, value.na_value is pandas.NA)
    if kind is pandas.DataFrame:
        return _reduce_frame(pandas, value)
    if kind in (pandas.DatetimeIndex, pandas.TimedeltaIndex):
        return _time_index, (value.array, value.name, value.freq)
    if kind is pandas.Categorical:
        return _categorical, (value.codes, value.dtype)
    if kind in (arrays.DatetimeArray, arrays.TimedeltaArray):
        zone = getattr(value, "tz", None)
        return _times, ((value.tz_convert(None) if zone else value).to_numpy(), zone)
    if kind is arrays.PeriodArray:
        return arrays.PeriodArray, (value.asi8, value.dtype)
    is_array = isinstance(value, pandas.api.extensions.ExtensionArray)
    if is_array and isinstance(value.dtype, pandas.StringDtype):
        return _strings, (value.to_numpy(dtype=object), value.dtype)
    return None


def _reduce_frame(pandas: Any, frame: Any) -> Any:
    """Send string columns as objects: a frame's pickle takes no plain array for a string array."""
    texts = {n: e for n, e in enumerate(frame.dtypes) if isinstance(e, pandas.StringDtype)}
    if not texts:
        return None
    plain = frame.copy(deep=False)
    for number in texts:
        plain.isetitem(number, frame.iloc[:, number].astype(object))
    return _frame, (plain, texts)


def _frame(frame: Any, texts: dict[int, Any]) -> Any:
    for number, dtype in texts.items():
        frame.isetitem(number, frame.iloc[:, number].astype(dtype))
    return frame


def _string_dtype(storage: str, is_nullable: bool) -> Any:
    pandas = _load("pandas")
    storage = storage if importlib.util.find_spec("pyarrow") else "python"
    if is_nullable:
        return pandas.StringDtype(storage)
    try:
        return pandas.StringDtype(storage.partition("_")[0], na_value=math.nan)
    except TypeError:  # Before pandas 2.3, ordinary text is held as objects.
        return _load("numpy").dtype(object)


def _strings(objects: Any, dtype: Any) -> Any:
    return objects if dtype == objects.dtype else _load("pandas").array(objects, dtype=dtype)


def _categorical(codes: Any, dtype: Any) -> Any:
    return _load("pandas").Categorical.from_codes(codes.copy(), dtype=dtype)


def _times(plain: Any, zone: Any) -> Any:
    times = _load("pandas").array(plain.ravel())
    return (times.tz_localize("UTC").tz_convert(zone) if zone else times).reshape(plain.shape)


def _time_index(times: Any, name: Any, frequency: Any) -> Any:
    index = _load("pandas").Index(times, name=name)
    # Versions disagree on whether a day is 24 hours, and the times matter more.
    with contextlib.suppress(ValueError, TypeError):
        index.freq = frequency
    return index


def _time_zone(name: str = "UTC", *offsets: object) -> Any:
    return datetime.timezone.utc if name == "UTC" else _load("zoneinfo").ZoneInfo(name)  # noqa: UP017


def joined(index: int) -> Any:
    """Stands in a pickle for an array that spans hosts; `PortableUnpickler` replaces it."""


class PortableUnpickler(pickle.Unpickler):
    """Reads pickles from other NumPy and pandas versions. `arrays` are those that span hosts."""

    def __init__(self, data: bytes, arrays: Sequence[Any] = ()) -> None:
        super().__init__(io.BytesIO(data))
        self._arrays = arrays

    def find_class(self, module: str, name: str) -> Any:
        if module.startswith("tpukit") and module.endswith("portable"):  # Each end's name for this.
            return self._arrays.__getitem__ if name == joined.__name__ else globals()[name]
        package, *rest = module.split(".")
        if package == "numpy" and rest[:1] in (["core"], ["_core"]):
            core = "core" if _load("numpy").__version__.startswith("1.") else "_core"
            module = ".".join([package, core, *rest[1:]])
        # pandas 3 no longer brings pytz.
        if module == "pytz" and name in ("_p", "_UTC") and not importlib.util.find_spec("pytz"):
            return _time_zone
        return super().find_class(module, name)


def read(results: Sequence[tuple[bytes, bytes, str | None]]) -> list[Any]:
    """Each host's value.

    Args:
        results: Each host's pickle, its parts of arrays, and its Python if the pickle has code.
    """
    for *_, python in results:
        if python not in (None, "{}.{}".format(*sys.version_info)):
            raise ValueError(f"It holds a function or class that only Python {python} can run.")
    arrays = _join([PortableUnpickler(parts).load() for _, parts, _ in results])
    return [PortableUnpickler(value, arrays).load() for value, _, _ in results]


def _join(parts: Sequence[list[Any]]) -> list[Any]:
    layouts = [[part[:2] for part in host] for host in parts]
    if any(layout != layouts[0] for layout in layouts):
        raise IncompleteArray
    arrays = []
    for index, (shape, _) in enumerate(layouts[0]):
        pieces = [piece for host in parts for piece in host[index][2]]
        if not pieces or sum(data.size for _, data in pieces) != math.prod(shape):
            raise IncompleteArray
        whole = _load("numpy").empty(shape, pieces[0][1].dtype)
        for where, data in pieces:
            whole[where] = data
        arrays.append(whole)
    return arrays
