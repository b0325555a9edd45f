"""Builds the host's Python environment, and fetches the tools that install into it."""

from __future__ import annotations

import json
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

from . import steps, versions

ENV = steps.STATE / "env"
SOURCES = steps.STATE / "sources.json"
_SPEC_SOURCES = steps.STATE / "spec-sources.json"
# While this exists, the environment is kept off the commands' PATH.
FOR_CALLS = steps.STATE / "env-for-calls"

_BUILT = ENV / "tpukit-built"
_UV = steps.STATE / "uv" / "bin" / "uv"
_SENT_PIP = (steps.STATE / "pip" / "pip.whl", steps.STATE / "pip" / "package")
_OTHER_ROUTE = (
    "The hosts need a route to GitHub for that (an external IP or Cloud NAT), or a mirror in "
    "env(UV_PYTHON_INSTALL_MIRROR=...)."
)


class NeedsPip(Exception):
    """The image has no pip to fetch uv with, so the client has to send its own."""


def fixed() -> str | None:
    """The interpreter that the host names for itself, as emulated hosts do."""
    return os.environ.get("TPUKIT_HOST_PYTHON")


def interpreter() -> str:
    return fixed() or str(ENV / "bin" / "python")


def _image() -> str:
    folders = [each for each in os.get_exec_path() if not each.startswith(str(steps.STATE))]
    return shutil.which("python3", path=os.pathsep.join(folders)) or sys.executable


def version_of(python: str) -> str:
    code = "import sys; print(*sys.version_info[:3], sep='.')"
    return _output([python, "-I", "-S", "-c", code])


def is_version(actual: str, wanted: str) -> bool:
    return f"{actual}.".startswith(f"{wanted}.")


def has(python: str, module: str) -> bool:
    code = f"import importlib.util as u; print(bool(u.find_spec({module!r})))"
    return _output([python, "-c", code]).endswith("True")


def _output(command: list[str]) -> str:
    try:
        done = subprocess.run(command, cwd="/", stdin=subprocess.DEVNULL, capture_output=True)
    except OSError:
        return ""
    return done.stdout.decode(errors="replace").strip()


def write_program(path: Path, body: str) -> None:
    text = f"#!/bin/sh\n{body}\n"
    if not path.exists() or path.read_text() != text:
        path.parent.mkdir(exist_ok=True)
        path.write_text(text)
        path.chmod(0o755)


def build(version: str, required: bool, for_calls: bool) -> bool:
    """Make the environment, unless one that will do exists. Returns whether it made one.

    Args:
        version: A Python's, or ``image`` for the one that the image has.
        required: Whether to fail, and not use the image's Python, if that one cannot be had.
        for_calls: Whether the user installs nothing, so that commands keep the image's Python.
    """
    image = _image()
    wanted = version_of(image) if version == "image" else version
    current = version_of(interpreter()) if _BUILT.exists() else ""
    stays = bool(current) and (not required or is_version(current, wanted))
    if for_calls and not current:
        FOR_CALLS.touch()
    if not stays:
        if is_version(version_of(image), wanted):
            _create(image)
        else:
            _create_or_fall_back(wanted, required, image)
        _link_libpython()
        _BUILT.touch()
        if current:
            steps.tell(f"Python {wanted} replaces {current}. Call restart_python() before a call.")
    if not for_calls:
        FOR_CALLS.unlink(missing_ok=True)
    return not stays


def _create(image: str) -> None:
    """Create the environment on the image's Python, with its packages. This needs no download."""
    _clear()
    command = [image, "-m", "venv", "--without-pip", "--system-site-packages", str(ENV)]
    # In the working folder, a user's logging.py would replace the module that venv imports.
    steps.run("Building the Python environment", command, folder=Path("/"))


def _clear() -> None:
    shutil.rmtree(ENV, ignore_errors=True)
    for marker in (steps.STATE / "done").iterdir():
        if marker.name == "pip" or marker.read_text() == "installs":
            marker.unlink()


def _create_or_fall_back(version: str, required: bool, image: str) -> None:
    own = ".".join(version_of(image).split(".")[:2])
    try:
        program = [uv(), "venv", "--no-project", "--python", version]
        what, retry = f"Getting Python {version}", not sources().get("no_index")
        # A trial in another folder first, so that a failure leaves a working environment alone.
        with tempfile.TemporaryDirectory() as trial:
            steps.run(what, [*program, trial], folder=Path.home(), retry=retry)
        _clear()
        steps.run(what, [*program, str(ENV)], folder=Path.home())
    except steps.StepFailed as failure:
        if required:
            advice = f"{_OTHER_ROUTE} python({own!r}) is the image's own, and needs no download."
            raise failure.advise(advice) from None
        steps.tell(
            f"Python {version} could not be downloaded, so the hosts use the image's Python {own}. "
            f"{_OTHER_ROUTE} The cause is in ~/.tpukit/setup.log."
        )
        _create(image)


def _link_libpython() -> None:
    """Link libpython into a folder on the loader's path.

    PyTorch/XLA needs it, and uv's Pythons keep it in a private folder.
    """
    base = Path(os.path.realpath(interpreter())).parent.parent
    if base != Path("/usr"):
        # The rest of that folder would hide the system's own libraries.
        for library in base.glob("lib/libpython3.[0-9]*.so*"):
            (ENV / "libpython").mkdir(exist_ok=True)
            (ENV / "libpython" / library.name).symlink_to(library)


def sources() -> dict[str, Any]:
    """Where packages come from, as the latest spec said."""
    return dict(json.loads(SOURCES.read_text())) if SOURCES.exists() else {}


def set_sources(given: dict[str, Any], inherits: bool) -> None:
    """A handle that only `inherits` adds to the spec's sources, which may be a private index."""
    if not inherits:
        _SPEC_SOURCES.write_text(json.dumps(given))
    elif _SPEC_SOURCES.exists():
        for key, kept in json.loads(_SPEC_SOURCES.read_text()).items():
            own = given.get(key)
            is_list = isinstance(own, list)
            given[key] = list(dict.fromkeys(kept + own)) if is_list else own or kept
    SOURCES.write_text(json.dumps(given))


def index_variables(more_indexes: list[str] | None = None) -> dict[str, str]:
    """The index settings for pip and uv, as variables. Options would show a token in `ps`."""
    given, variables = sources(), {}

    def listed(key: str, variable: str) -> list[str]:
        return [*map(_url, given.get(key, ())), *os.environ.get(variable, "").split()]

    if given.get("index") or os.environ.get("PIP_INDEX_URL"):
        index = _url(given.get("index") or os.environ["PIP_INDEX_URL"])
        variables["PIP_INDEX_URL"] = index
        if given.get("index") or not {"UV_DEFAULT_INDEX", "UV_INDEX_URL"} & set(os.environ):
            variables["UV_DEFAULT_INDEX"] = variables["UV_INDEX_URL"] = index
    extra = [*listed("extra", "PIP_EXTRA_INDEX_URL"), *(more_indexes or ())]
    links = listed("links", "PIP_FIND_LINKS")
    trusted = listed("trusted", "PIP_TRUSTED_HOST")
    for values, for_pip, for_uv, separator in (
        (extra, "PIP_EXTRA_INDEX_URL", "UV_EXTRA_INDEX_URL", " "),
        (links, "PIP_FIND_LINKS", "UV_FIND_LINKS", ","),
        (trusted, "PIP_TRUSTED_HOST", "UV_INSECURE_HOST", " "),
    ):
        if values:
            variables[for_pip] = " ".join(values)
            variables[for_uv] = separator.join(filter(None, [*values, os.environ.get(for_uv)]))
    if extra:
        # pip looks in every index, and uv by default only in the first that knows the name.
        variables["UV_INDEX_STRATEGY"] = os.environ.get("UV_INDEX_STRATEGY", "unsafe-best-match")
    if given.get("no_index"):
        variables["PIP_NO_INDEX"] = "1"
    return variables


def has_no_index() -> bool:
    said = os.environ.get("PIP_NO_INDEX", "").lower()
    return bool(sources().get("no_index")) or said in ("1", "true", "yes", "on")


def _url(text: str) -> str:
    return (Path.home() / text[2:]).as_uri() if text.startswith("~/") else os.path.expandvars(text)


def pip_command(python: str) -> list[str] | None:
    """How that interpreter runs its own pip, or else the one that the client sent."""
    if has(python, "pip"):
        return [python, "-m", "pip"]
    return next(([python, str(each / "pip")] for each in _SENT_PIP if each.exists()), None)


def uv(retry: bool = True) -> str:
    """The user's wheel of uv if there is one, or else the pinned version."""
    if _UV.exists():
        return str(_UV)
    installed = shutil.which("uv")
    if installed and _output([installed, "--version"]).split()[1:2] == [versions.UV]:
        return installed
    links = [*sources().get("links", ()), *os.environ.get("PIP_FIND_LINKS", "").split()]
    if any(_unpack_uv(Path(each).expanduser()) for each in links):
        return str(_UV)
    pip = pip_command(fixed() or _image())
    if pip is None:
        raise NeedsPip
    with tempfile.TemporaryDirectory() as folder:
        command = [*pip, "download", "--no-deps", "--only-binary=:all:", "--dest", folder]
        command.append("--disable-pip-version-check")
        variables = {**index_variables(), "PIP_LOG": f"{folder}/log"}
        variables.update({} if retry else {"PIP_RETRIES": "0"})
        try:
            steps.run("Downloading uv", [*command, f"uv=={versions.UV}"], variables, retry=retry)
        except steps.StepFailed as failure:
            if installed:
                return installed
            raise failure.advise("A wheel of uv in a folder of pip('-f FOLDER') will do.") from None
        _unpack_uv(Path(folder))
    return str(_UV)


def _unpack_uv(folder: Path) -> bool:
    system = "macosx" if sys.platform == "darwin" else "linux"
    found = sorted(folder.glob(f"uv-*{system}*{platform.machine()}*.whl"))
    if not found:
        return False
    pinned = [each for each in found if each.name.startswith(f"uv-{versions.UV}-")]
    _UV.parent.mkdir(parents=True, exist_ok=True)
    draft = _UV.with_suffix(".draft")
    with zipfile.ZipFile((pinned or found)[-1]) as wheel:
        draft.write_bytes(wheel.read(next(n for n in wheel.namelist() if n.endswith("scripts/uv"))))
    draft.chmod(0o755)
    draft.replace(_UV)
    return True


def write_pip_programs() -> None:
    """Write `pip` and `pip3`. Otherwise the image's pip would run, and install somewhere else."""
    python = shlex.quote(interpreter())
    body = (
        f'{python} -c "import pip" 2>/dev/null && exec {python} -m pip "$@"\n'
        f'VIRTUAL_ENV={shlex.quote(str(ENV))} exec {shlex.quote(str(_UV))} pip "$@"'
    )
    for name in ("pip", "pip3"):
        if not (ENV / "bin" / name).exists():
            write_program(ENV / "bin" / name, body)
