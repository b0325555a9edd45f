"""Records what a release offers and stores, for later ones to be held to.

With the release's own package first on the path: python record.py FOLDER
"""

import contextlib
import inspect
import json
import shutil
import sqlite3
import sys
from pathlib import Path

import typer

import tpukit
from tpukit._cli import app

ZONE = "us-east5-a"
START = 1_800_000_000
# What stands in the ledger for the emulator's address, whose port changes.
ENDPOINT = "ENDPOINT"


def specs():
    """One of each kind, by name."""
    tpu = tpukit.tpu("v6e-16").spot().labels(team="vision").tags("ssh").startup_script("echo up")
    unnamed = {
        "node": tpu.ttl("2h"),
        "request": tpu.queued().slices(2),
        "on-compute": tpukit.tpu("v6e-4").via("compute").ttl("3h"),
        "slice": tpukit.tpu("v6e-16").via("compute"),
        "vm": tpukit.instance("e2-small").boot_disk(50),
        "held": tpukit.reservation("n2-standard-2", 2).specific_only(),
        "pool": tpukit.node_pool("train").tpu("v6e-16").taint("tpu", "yes"),
    }
    return {name: spec.name(name).zones(ZONE) for name, spec in unnamed.items()}


def emulator(now=START):
    cloud = tpukit.emulator.Emulator(
        clock=tpukit.emulator.SimulatedClock(now), startup_scripts=False
    )
    cloud.add_cluster("train", ZONE)
    return cloud


def parameters(member):
    if not (inspect.isfunction(member) or member is tpukit.Session):
        return None
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(member).parameters.values()
    ]


def interface(handles):
    """For each thing that a user can get hold of, its members and their parameters."""
    tpu, spec = handles["node"], specs()["node"]
    job = tpu.submit("true")
    with tpu.forward(6006) as forward:
        things = {
            "tpukit": tpukit,
            "manifests": tpukit.manifests,
            "emulator": tpukit.emulator,
            "Emulator": tpukit.emulator.Emulator(),
            "SimulatedClock": tpukit.emulator.SimulatedClock(),
            "Session": tpukit.Session,
            "error": tpukit.RemoteError("It failed."),
        }
        returned = [*specs().values(), *handles.values(), tpu.workers(0), job, forward]
        returned += [job.wait()[0], tpu.probe()[0], tpu.upload(__file__), tpu.cost()]
        returned += [spec.check(), spec.check()[0], tpukit.manifests.plan(spec)]
        things |= {type(each).__name__: each for each in returned}
        return {title: _members(thing) for title, thing in things.items()}


def _members(thing):
    names = getattr(thing, "__all__", None) or [each for each in dir(thing) if each[0] != "_"]
    find = getattr if inspect.ismodule(thing) else inspect.getattr_static
    return {name: parameters(find(thing, name)) for name in names}


def flags():
    return {
        name: sorted(flag for each in command.params for flag in (*each.opts, *each.secondary_opts))
        for name, command in typer.main.get_command(app).commands.items()
    }


def record(folder):
    folder.mkdir(parents=True)

    def save(name, value):
        lines = [f" {json.dumps(key)}: {json.dumps(each)}" for key, each in value.items()]
        (folder / name).write_text("{\n" + ",\n".join(lines) + "\n}\n")

    with emulator() as cloud:
        handles = {name: spec.create() for name, spec in specs().items()}
        creates = [c for c in cloud.calls if c.method == "POST" and "setLabels" not in c.path]
        save("calls.json", {str(n): [c.path, dict(c.query), c.body] for n, c in enumerate(creates)})
        text = (folder / "calls.json").read_text()
        (folder / "calls.json").write_text(text.replace(cloud.endpoint, ENDPOINT))
        save("node-labels.json", handles["node"].labels)
        with contextlib.closing(sqlite3.connect(cloud.folder / "tpukit" / "ledger.sqlite3")) as db:
            (version,) = db.execute("PRAGMA user_version").fetchone()
            dump = "\n".join([*db.iterdump(), f"PRAGMA user_version = {version};\n"])
        (folder / "ledger.sql").write_text(dump.replace(cloud.endpoint, ENDPOINT))
        manifests = [specs()[name].to_manifest() for name in handles]
        (folder / "manifests.yaml").write_text("---\n".join(manifests))

        first = handles["node"].workers(0)
        first.submit("echo trained", name="good").wait()
        first.submit("echo no data; exit 3", name="bad").wait(check=False)
        first.submit("sleep 600", name="unwanted").cancel()
        shutil.copytree(cloud.host_folder("node") / ".tpukit" / "jobs", folder / "jobs")

        members = interface(handles)
        save("members.json", {f"{t}.{n}": p for t in members for n, p in members[t].items()})
        save("flags.json", flags())


if __name__ == "__main__":
    record(Path(sys.argv[1]))
