"""Prepares a host: its Python, its packages and the user's set-up commands, each step once."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from . import pinning, pythons, steps

_HUGEPAGES = Path("/sys/kernel/mm/transparent_hugepage/enabled")
_HASHES = re.compile(r"\s+--hash[=\s]\s*\S+")
_WHAT_IS_ASKED = ("title", "lines", "constraints", "local", "extras", "options")
_CONFLICT = re.compile(r"ResolutionImpossible|No solution found|\(constraint\)")
_NO_VERSION = {"SETUPTOOLS_SCM_PRETEND_VERSION": "0.0.0", "PDM_BUILD_SCM_VERSION": "0.0.0"}
# Records each line at which `set -e` would stop. It goes on the script's first line, so that line
# numbers do not change.
_TRAP = (
    """trap 'printf "%s\\t%s\\t%s\\t%s\\0" $? $LINENO "${BASH_SOURCE-}" "$BASH_COMMAND" """
    """>>"$_tpukit_failed"' ERR; """
)
# Sets the trap in a script file that the command runs, but not in scripts nested deeper.
_FOR_SCRIPT_FILE = f"unset BASH_ENV; case $0 in *.sh | *.bash) set -E; {_TRAP} esac"
_DOWNLOADS = re.compile(r"\b(apt|apt-get|pip[\d.]*|uv|curl|wget|git)\s")


def begin(
    secrets: list[str],
    awaits_startup: bool,
    hugepages: bool,
    sources: dict[str, Any] | None,
    python: dict[str, Any] | None,
    inherits: bool = False,
    fetches_uv: bool = False,
) -> dict[str, Any]:
    """Wait for the host, and build its environment if `python` has `pythons.build`'s arguments.

    Returns the environment's version, and whether it is new or the host's fixed one.

    Args:
        fetches_uv: Try once to get uv for a new environment. The install deals with a failure.
    """
    with steps.exclusive(secrets):
        if awaits_startup:
            steps.await_startup_script()
        if hugepages:
            _enable_hugepages()
        if sources is not None:
            pythons.set_sources(sources, inherits)
        fixed = pythons.fixed()
        if fixed:
            pythons.write_program(steps.STATE / "bin" / "python", f'exec {shlex.quote(fixed)} "$@"')
        if python is None:
            return {}
        try:
            is_new = not fixed and pythons.build(**python)
        except pythons.NeedsPip:
            return {"needs_pip": True}
        if is_new and fetches_uv:
            with contextlib.suppress(steps.StepFailed, pythons.NeedsPip):
                pythons.uv(retry=False)
        version = pythons.version_of(pythons.interpreter())
        return {"version": version, "is_new": is_new, "is_fixed": bool(fixed)}


def _enable_hugepages() -> None:
    """Try to enable hugepages. JAX asks for them on v5e and newer, which then start faster."""
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if steps.is_own_machine() and "[always]" not in _HUGEPAGES.read_text():
            command = ["/usr/bin/sudo", "-n", "tee", str(_HUGEPAGES)]
            subprocess.run(command, input=b"always\n", capture_output=True, timeout=20)


def install(
    secrets: list[str],
    plan: list[dict[str, Any]],
    keeps_image: bool,
    versions: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Give the environment a pip, and run the plan's steps unless they were the latest to be run.

    Args:
        keeps_image: Whether the image's packages must count as installed, as TensorFlow must.
        versions: The record of a run that keeps its versions. The answer has it, completed.
    """
    with steps.exclusive(secrets):
        pins = pinning.Pins(versions)
        # Only the latest plan counts, so that going back to an earlier one installs again.
        record = steps.STATE / "done" / "pip"
        whole = json.dumps([pythons.interpreter(), plan, pythons.sources()])
        wanted = hashlib.sha256(whole.encode()).hexdigest()
        try:
            installer = _Installer(keeps_image)
            if not pythons.fixed() and not (pythons.ENV / "bin" / "pip").exists():
                installer.add_pip(is_urgent=bool(plan))
            if plan and not (record.exists() and record.read_text() == wanted):
                record.unlink(missing_ok=True)
                asked: list[Any] = [keeps_image]
                for step in plan:
                    steps.tell(f"{step['title']}.")
                    asked += [step.get(each) for each in _WHAT_IS_ASKED]
                    installer.perform_pinned(step, pins, pins.key(asked))
                record.with_name("asked").write_text(pins.key(asked))
                record.write_text(wanted)
        except pythons.NeedsPip:
            return {"needs_pip": True}
        return {"versions": pins.known}


def add(
    secrets: list[str], module: str | None, requirements: list[str], keeps_image: bool
) -> dict[str, Any]:
    """Install what tpukit itself needs, unless the environment can import that module."""
    if module and pythons.has(pythons.interpreter(), module):
        return {}
    with steps.exclusive(secrets):
        title = f"Installing {', '.join(requirements)}"
        try:
            _Installer(keeps_image).perform({"title": title, "lines": requirements})
        except pythons.NeedsPip:
            return {"needs_pip": True}
        except steps.StepFailed as failure:
            advice = "With no package index, put their wheels in a folder of pip('-f FOLDER')."
            raise failure.advise(advice) from None
        return {}


class _Installer:
    """Installs with uv, or with pip where uv would be wrong or cannot be had."""

    def __init__(self, keeps_image: bool) -> None:
        self._python = pythons.interpreter()
        config = pythons.ENV / "pyvenv.cfg"
        sees_image = config.exists() and "site-packages = true" in config.read_text()
        # uv does not see the image's packages in the environment, and would install them again.
        self._prefers_pip = bool(pythons.fixed()) or (keeps_image and sees_image)

    def add_pip(self, is_urgent: bool) -> None:
        """Try to install a recent pip, since the image's may be too old. A failure is ignored."""
        if is_urgent or not pythons.has(self._python, "pip"):
            with contextlib.suppress(steps.StepFailed):
                self._run({"title": "Installing pip", "lines": ["pip>=23"]}, retry=False)
        pythons.write_pip_programs()

    def perform_pinned(self, step: dict[str, Any], pins: pinning.Pins, key: str) -> None:
        try:
            self.perform(pins.applied_to(key, step))
        except steps.StepFailed as failure:
            raise (failure.advise(pinning.GONE) if key in pins.known else failure) from None
        pins.note(key)

    def perform(self, step: dict[str, Any]) -> None:
        code = pythons.fixed() and step.get("code")
        try:
            self._run(step, retry=not code)
        except steps.StepFailed as failure:
            # An emulated host borrows the client's packages, but a build fetches its own tools.
            if not (code and "install build dependencies" in failure.output):
                raise
            ask = [self._python, "-c", "import sysconfig; print(sysconfig.get_path('purelib'))"]
            packages = Path(subprocess.check_output(ask, text=True, cwd="/").strip())
            (packages / "tpukit-workdir.pth").write_text(f"{Path.home() / code}\n")
            steps.tell(
                f"{step['title']}: its build tools cannot be downloaded, so ~/{code} is only put "
                "on Python's path. Its commands and its metadata are missing."
            )

    def _command(self, step: dict[str, Any]) -> tuple[str, list[str]]:
        """The installer's name, and the start of its command line."""
        needs_pip = self._prefers_pip or any(each[0] == "pip" for each in step.get("options", ()))
        pip = pythons.pip_command(self._python) if needs_pip else None
        if pip is None:
            try:
                command = [pythons.uv(), "pip", "install", "--python", self._python]
                return "uv", command + (["--no-index"] if pythons.has_no_index() else [])
            except steps.StepFailed:
                pip = pythons.pip_command(self._python)
                if pip is None:
                    raise
                self._prefers_pip = True
        return "pip", [*pip, "install"]

    def _run(self, step: dict[str, Any], retry: bool) -> None:
        tool, command = self._command(step)
        folder = Path.home() / step.get("folder", "")
        local = [os.path.expanduser(each) for each in step.get("local", ())]
        lines, extras = step["lines"], [f"--extra={each}" for each in step.get("extras", ())]
        with tempfile.TemporaryDirectory() as scratch:
            variables = pythons.index_variables(step.get("indexes"))
            variables.update(_NO_VERSION if step.get("needs_version") else {})
            variables["PIP_LOG"] = f"{scratch}/log"
            if not retry:
                variables["PIP_RETRIES"] = variables["UV_HTTP_RETRIES"] = "1"

            def run(*words: str) -> None:
                steps.run(step["title"], [*words], variables, folder=folder, retry=retry)

            if step.get("locked"):
                # pip takes hashes for all packages or for none, and a local wheel has its own.
                hashes = tool == "uv" and not pythons.has_no_index()
                export = ["export", "--quiet", "--frozen", "--no-default-groups", *extras]
                export += ["--no-emit-project", *([] if hashes else ["--no-hashes"])]
                run(pythons.uv(), *export, f"--output-file={scratch}/locked.txt")
                command += ["-r", f"{scratch}/locked.txt"]
            if tool == "uv" and step.get("reads_sources"):
                command += ["-r", "pyproject.toml", *extras]
            if tool == "pip" and local:
                lines = [_HASHES.sub("", each) for each in lines]
            for option, listed in (("-r", lines), ("-c", step.get("constraints"))):
                if listed:
                    file = Path(scratch, f"{option[1]}.txt")
                    file.write_text("".join(f"{each}\n" for each in listed), encoding="utf-8")
                    command += [option, str(file)]
            for installer, name, value in step.get("options", ()):
                if installer in (tool, "both"):
                    command.append(f"{name}={value}" if value else name)
            run(*command, *local)
            rebuilt = [each for each in local if each.endswith(".whl")]
            if tool == "pip" and rebuilt:
                # pip skips a wheel whose version is installed, even if the wheel was rebuilt.
                pip_install = command[: command.index("install") + 1]
                run(*pip_install, "--force-reinstall", "--no-deps", *rebuilt)


def setup(
    secrets: list[str],
    commands: list[tuple[str, bool]],
    keeps_image: bool = False,
    versions: dict[str, Any] | None = None,
) -> dict[str, Any]:
    """Run each command that has not yet succeeded here. Its flag says if it installs packages."""
    with steps.exclusive(secrets):
        texts, pins = [command for command, _ in commands], pinning.Pins(versions)
        for index, (command, installs) in enumerate(commands):
            key = json.dumps([command, texts[:index].count(command)])
            marker = steps.STATE / "done" / hashlib.sha256(key.encode()).hexdigest()
            if not marker.exists():
                if installs and versions is not None:
                    _run_pinned(texts[: index + 1], pins, keeps_image)
                else:
                    _run_script(command, {})
                marker.write_text("installs" if installs else "")
        return {"versions": pins.known}


def _run_pinned(scripts: list[str], pins: pinning.Pins, keeps_image: bool) -> None:
    """Run the last of the scripts so that it leaves the versions that it left the first time."""
    plan = steps.STATE / "done" / "asked"
    key = pins.key(plan.read_text() if plan.exists() else keeps_image, scripts)
    file = steps.STATE / "constraints.txt"
    file.write_text("".join(f"{each}\n" for each in pins.constraints(key)))
    names = ("PIP_CONSTRAINT", "UV_CONSTRAINT") if key in pins.known else ()
    try:
        _run_script(scripts[-1], {e: f"{os.environ.get(e, '')} {file}".strip() for e in names})
    except steps.StepFailed as failure:
        # A script may install one version and then another, which no constraint allows.
        if not (names and _CONFLICT.search(failure.output)):
            raise
        _run_script(scripts[-1], {})
    if unmet := pins.unmet(key):
        step = {"title": "Restoring the first TPU's versions", "lines": unmet}
        try:
            _Installer(keeps_image).perform({**step, "options": [("both", "--no-deps", "")]})
        except steps.StepFailed as failure:
            raise failure.advise(pinning.GONE) from None
    pins.note(key)


def _run_script(script: str, variables: dict[str, str]) -> None:
    first, *rest = steps.masked(script).strip().splitlines()
    what = f"setup({first[:60] + ('...' if rest or first[60:] else '')!r})"
    if re.search(r"\b(apt|apt-get|dpkg|add-apt-repository)\b|\.(sh|bash)\b", script):
        steps.await_apt()
    with tempfile.TemporaryDirectory() as scratch:
        record, hook = Path(scratch, "failed"), Path(scratch, "hook")
        where = f"_tpukit_failed={shlex.quote(str(record))}; "
        hook.write_text(where + _FOR_SCRIPT_FILE)
        # The record is emptied at each start, so that it covers only the last attempt.
        start = f'{where}: >"$_tpukit_failed"; {_TRAP}'
        start += f"export BASH_ENV=${{BASH_ENV:-{shlex.quote(str(hook))}}}; "
        bash = shutil.which("bash") or "/bin/bash"
        try:
            steps.run(
                what,
                [bash, "--norc", "-E", "-c", "--", start + script],
                variables,
                missed_a_download=lambda: any(map(_DOWNLOADS.search, _failed_lines(record))),
            )
        except steps.StepFailed as failure:
            raise failure.advise("\n".join(_failed_lines(record))) from None
        for line in _failed_lines(record):
            steps.tell(
                f"In {what}, {line} The script went on; `set -e` would stop it. Its output is in "
                "~/.tpukit/setup.log."
            )


def _failed_lines(record: Path) -> list[str]:
    text = record.read_text(errors="replace") if record.exists() else ""
    failures = [each.split("\t", 3) for each in dict.fromkeys(text.split("\0")) if each]
    return [
        f"line {number}{f' of {file}' if file.endswith(('.sh', '.bash')) else ''} "
        f"(`{steps.masked(command)[:200]}`) failed with code {code}."
        for code, number, file, command in failures[-5:]
    ]
