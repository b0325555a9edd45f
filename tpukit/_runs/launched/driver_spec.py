"""The driver VM's spec, and the TPU's spec and the copy of tpukit that it gets."""

from __future__ import annotations

import re
import shutil
import tomllib
from collections.abc import Sequence
from dataclasses import replace
from importlib import metadata
from pathlib import Path

from tpukit._core.spec import description_of
from tpukit._kinds.instance.description import InstanceDescription
from tpukit._kinds.instance.spec import instance_spec
from tpukit._kinds.tpu.description import SSH_METADATA, TpuDescription
from tpukit._model import labels
from tpukit._model.buckets import StoragePath
from tpukit._model.software import Software, SshOptions
from tpukit._runs.launched import finding, hiding, plans

MACHINE_TYPE = "e2-small"
SPARE_SECONDS = 3600
"""How much longer than the run's ttl it may live, for its own set-up and for the last delete."""

_DISK_GB = 20
_WINDOWS_ROOT = re.compile(r"^(?:([A-Za-z]):(?=\\)|\\\\)")
_PACKAGE = Path(__file__).parents[2]
# The variables that say how a host reaches its packages.
_PASSED_ON = re.compile(r"(?i:https?_proxy|no_proxy)|PIP_INDEX_URL|UV_(DEFAULT_INDEX|INDEX_URL)")
# Google runs this at every boot, as root, so the first start is the same as one after a reboot. The
# login's name is not known before the VM exists. The folder's name is unique to the run.
# `sync` keeps the install and the secrets through a crash just after the launch.
_STARTUP = """\
#!/bin/bash
# tpukit: keeps the driver of a run going, once the launcher has sent it over SSH.
while sleep 0.5; do
  for start in ~/{start} /home/*/{start}; do
    [ -f "$start" ] || continue
    if [ -O "$start" ]; then sh "$start"
    else sync; runuser -u "$(stat -c %U "$start")" -- sh "$start"; fi
    [ $? != {done} ] || exit
    sleep 5
  done
done </dev/null &>/dev/null &
"""


def folder_on_vm(run_id: str) -> str:
    return f".tpukit/run-{run_id}"


def describe(
    tpu: TpuDescription, run_id: str, zones: Sequence[str], account: str, folder: StoragePath
) -> InstanceDescription:
    """A VM that sits where the TPU does, and that the user reaches in the same way."""
    assert tpu.name
    assert tpu.ttl
    network, software = tpu.network, tpu.software
    script = _STARTUP.format(start=f"{folder_on_vm(run_id)}/{plans.START}", done=plans.DONE)
    spec = (
        instance_spec(MACHINE_TYPE, None)
        .name(labels.driver_name(tpu.name))
        .ttl(tpu.ttl + SPARE_SECONDS)
        .boot_disk(_DISK_GB)
        .network(network.name, network.subnetwork, network.external_ips)
        .service_account(account)
        .description(f"{finding.DESCRIPTION}{folder}")
        .fields(scheduling={"automaticRestart": True})
        .metadata({key: value for key, value in tpu.metadata if key in SSH_METADATA})
        .startup_script(script)
        .pip(_requirements())
        .secrets({k: v for k, v in software.env + software.secrets if _PASSED_ON.fullmatch(k)})
    )
    vm = description_of(spec.tags(tpu.tags) if tpu.tags else spec)
    marks = tuple(sorted({**dict(tpu.labels), labels.RUN: run_id}.items()))
    software = replace(vm.software, ssh=software.ssh)
    return replace(vm, zones=tuple(zones), labels=marks, software=software)


def tpu_for_driver(tpu: TpuDescription, run_id: str, zone: str) -> TpuDescription:
    """The description as the driver VM uses it: marked, and reached from inside the network."""

    def adapted(choice: TpuDescription, alternatives: Sequence[TpuDescription]) -> TpuDescription:
        is_inside = choice.network.name == tpu.network.name or not choice.network.external_ips
        given = choice.software.ssh
        ssh = SshOptions(internal_ips=is_inside, timeout=given.timeout)
        if given.iap:
            ssh = SshOptions(iap=True, timeout=given.timeout)
        marks = {**dict(choice.labels), labels.RUN: run_id, labels.DRIVER_ZONE: zone}
        return replace(
            choice,
            keep_on_error=None,
            labels=tuple(sorted(marks.items())),
            software=replace(
                hiding.with_keys_as_secrets(_with_posix_paths(choice.software)), ssh=ssh
            ),
            alternatives=tuple(alternatives),
        )

    _, *others = tpu.choices()
    return adapted(tpu, [adapted(each, ()) for each in others])


def _with_posix_paths(software: Software) -> Software:
    r"""With ``C:\a`` as ``/C/a``, which is where a frozen folder has it."""

    def posix(text: str) -> str:
        path, count = _WINDOWS_ROOT.subn(r"/\1", text)
        return path.replace("\\", "/") if count else text

    workdir = software.workdir
    return replace(
        software,
        pip=tuple(map(posix, software.pip)),
        modules=tuple(map(posix, software.modules)),
        workdir=workdir and replace(workdir, path=posix(workdir.path)),
        pip_folder=software.pip_folder and posix(software.pip_folder),
    )


def copy_tpukit(folder: Path) -> None:
    """Copy the very files that are running here, however they were installed."""
    shutil.copytree(_PACKAGE, folder / "tpukit", ignore=shutil.ignore_patterns("__pycache__"))


def _requirements() -> list[str]:
    """A checkout's own list comes first, since that of an editable install may be out of date."""
    if (file := _PACKAGE.with_name("pyproject.toml")).is_file():
        project = tomllib.loads(file.read_text(encoding="utf-8")).get("project", {})
        if project.get("name") == "tpukit":
            return list(project["dependencies"])
    return [each for each in metadata.requires("tpukit") or () if "extra ==" not in each]
