"""``make test-live PROJECT=... ZONE=...``: the contract on a real account, which costs money.

It is its own pytest plugin, in place of the conftest files, which keep tests on loopback.
"""

import contextlib
import os
import re
import secrets
import signal
import sys
import warnings
from pathlib import Path

import pytest

import tpukit
from tests.contract.live_report import Redactor, Report
from tpukit._cloud import project as projects
from tpukit._cloud import storage
from tpukit._core import defaults
from tpukit._core.attaching import delete_named
from tpukit._model.buckets import StoragePath
from tpukit._model.durations import parse_duration

USAGE = (
    "make test-live PROJECT=my-project ZONE=us-east5-a [TYPE=v6e-1] [VIA=compute] "
    "[BUCKET=gs://my-bucket] [IAP=yes] [CONFIRM=yes]"
)
TTL_MINUTES, LIKELY_MINUTES, TEST_MINUTES = 20, 5, 60
# Long enough for a TPU to boot, since Compute Engine counts from the request.
SHORT_TTL = "5m"


def smallest_in(zone, route):
    """The catalogue's type with the fewest chips there, the cheapest first."""
    offered = []
    for row in tpukit.accelerators().itertuples():
        if zone in row.zones and row.hosts == 1:
            spec = tpukit.tpu(row.type).via(route).zones(zone).spot()
            with contextlib.suppress(tpukit.InvalidSpecError):  # That route lacks the type.
                spec.requests()
                price = spec.estimate().per_hour
                offered.append((row.chips, price or float("inf"), row.type))
    if not offered:
        sys.exit(f"The catalogue has no single-host TPU for {route} in {zone}. Give a TYPE.")
    return min(offered)[2]


class Live:
    """The fixtures. Whatever they create has `prefix` in its name, for `clean_up` to find."""

    def __init__(self, zone, type, route):
        self.where = {"zone": zone, "type": type, "route": route}
        self.spec = tpukit.tpu(type).via(route).zones(zone).spot().ttl(f"{TTL_MINUTES}m")
        self.spec.requests()  # It refuses what cannot be sent.
        self.estimate = self.spec.estimate()
        self.prefix, self.names = f"tpukit-contract-{secrets.token_hex(5)}", []
        bucket = os.environ.get("BUCKET")
        self.own_folder = StoragePath.parse(bucket) / self.prefix if bucket else None
        self.has_used_folder = self.is_confirmed = False
        self.short_ttl = parse_duration(os.environ.get("TTL") or SHORT_TTL, "TTL")
        if self.short_ttl > TTL_MINUTES * 60:
            sys.exit(f"TTL is at most {TTL_MINUTES}m.")
        self.iap = (os.environ.get("IAP") or "no").lower()
        if self.iap not in ("yes", "no"):
            sys.exit(f"IAP is yes or no, not {self.iap}.")

    def pytest_collection_modifyitems(self, items):
        left_out = {
            "[tpu-api]": self.where["route"] != "tpu-api",
            "no_help_from_this_machine": True,  # live_checks.py runs it, and checks more.
            "to_a_bucket": not self.own_folder,
            "through_iap": self.iap == "no",
        }
        words = [word for word, is_left_out in left_out.items() if is_left_out]
        items[:] = [item for item in items if not any(word in item.name for word in words)]

    def pytest_collection_finish(self, session):
        count, price = len(session.items), self.estimate.per_hour
        place = os.environ.get("TPUKIT_ENDPOINT") or "Google Cloud"
        print(f"\n{count} spot TPUs, one at a time, in {os.environ['PROJECT']} at {place}.")
        print(self.estimate)
        if price is None:
            print(f"The cost is unknown: up to {count * TTL_MINUTES} minutes of that TPU.")
        else:
            likely, most = (count * price * each / 60 for each in (LIKELY_MINUTES, TTL_MINUTES))
            print(f"Likely ${likely:.2f} in all, or ${most:.2f} if each lasts until its ttl.")
        print(
            "Disks and addresses come on top, and so does a TPU whose ttl fails, until its delete."
        )
        if self.own_folder:
            print(f"A few small objects go to {self.own_folder}, and are deleted at the end.")
        answer = os.environ.get("CONFIRM") or (sys.stdin.isatty() and input("Type yes to go on: "))
        if answer != "yes":
            pytest.exit("Nothing was created. Answer yes, or add CONFIRM=yes.", returncode=2)
        self.is_confirmed = True

    @pytest.fixture
    def zone(self):
        return self.where["zone"]

    @pytest.fixture
    def type(self):
        return self.where["type"]

    @pytest.fixture
    def route(self):
        return self.where["route"]

    @pytest.fixture
    def name(self):
        self.names.append(f"{self.prefix}-{len(self.names):02}")
        return self.names[-1]

    @pytest.fixture
    def spot(self, name):
        yield self.spec.name(name)
        self._delete(name)

    @pytest.fixture
    def folder(self):
        self.has_used_folder = True
        return self.own_folder

    @pytest.fixture
    def stored(self):
        def contents(file):
            found = [each.url for each in self._objects() if each.url.path.endswith(f"/{file}")]
            return [storage.read(defaults.current().connection, url) for url in found]

        return contents

    @pytest.fixture
    def jax_package(self):
        """What holds the chips. With JAX=none, something else must."""
        package = os.environ.get("JAX") or "jax[tpu]"
        return None if package == "none" else package

    @pytest.fixture
    def left(self, name):
        def listed():
            with warnings.catch_warnings():  # A silent zone must not pass for an empty one.
                warnings.filterwarnings(
                    "error", f".*{re.escape(self.where['zone'])}.*did not answer"
                )
                return [each for each in tpukit.fleet().name if each.startswith(name)]

        return listed

    @pytest.fixture
    def hosts(self):
        return self.short_ttl, 15 * 60

    def clean_up(self):
        """Delete the TPUs, and then what they stored. Returns what may be left."""
        where = f"--zone {self.where['zone']} --project {os.environ['PROJECT']}"
        steps = {f"tpukit down {name} {where}": (self._delete, name) for name in self.names}
        if self.has_used_folder:
            steps[f"gcloud storage rm --recursive {self.own_folder}"] = (self._empty_folder,)
        problems = []
        for command, (step, *arguments) in steps.items():
            try:
                step(*arguments)
            except (Exception, KeyboardInterrupt) as error:
                problems.append(f"SOMETHING MAY BE LEFT. Run: {command}\n{error!r}")
        return problems

    def _delete(self, name):
        with contextlib.suppress(tpukit.NotFoundError):
            delete_named(defaults.current(), [name], self.where["zone"], "tpu", force=False)

    def _objects(self):
        return list(storage.objects(defaults.current().connection, self.own_folder))

    def _empty_folder(self):
        with contextlib.suppress(tpukit.NotFoundError):  # There is no such bucket.
            for each in self._objects():
                storage.delete(defaults.current().connection, each.url)


def redactor_for(live):
    """Google may refuse to give a name. The redactor's patterns then find it."""
    redactor, connection = Redactor(), defaults.current().connection
    redactor.hide("<project>", *connection.project.split(":"))
    if folder := live.own_folder:
        redactor.hide("<bucket>", folder.bucket, *folder.path.split("/")[:-1])
    with contextlib.suppress(tpukit.TpukitError):
        redactor.hide_secret(connection.credentials.token)
        redactor.hide("<project>", getattr(connection.credentials, "quota_project_id", None))
        redactor.hide("<account>", *connection.account.split("@"))
    with contextlib.suppress(tpukit.TpukitError):
        redactor.hide("<project>", projects.number_of(connection, connection.project))
    return redactor


def finish(live, report, file):
    """Clean up and write the report. Returns whether nothing is left."""
    problems = live.clean_up()
    report.notes += problems or ["Nothing is left."]
    try:
        file.write_text(redactor_for(live)(report.text()), encoding="utf-8")
    finally:
        print("\n".join(report.notes))
    print(f"The report is in {file}. Read it before you attach it to a bug.")
    return not problems


def main(arguments):
    project, zone = os.environ.get("PROJECT"), os.environ.get("ZONE")
    if not (project and zone):
        sys.exit(f"This creates real TPUs, so it is off unless you name where:\n  {USAGE}")
    if set(zone) & set("*?"):
        sys.exit(f"ZONE is one zone, not a pattern such as {zone}.")
    route = os.environ.get("VIA") or "tpu-api"
    try:
        tpukit.configure(project=project)
        tpukit.tpu("v6e-1").zones(zone).via(route)  # It refuses what is misspelt.
        live = Live(zone, os.environ.get("TYPE") or smallest_in(zone, route), route)
    except tpukit.TpukitError as error:
        sys.exit(str(error))
    # Other plugins load slowly, and one that repeats tests would create more TPUs than announced.
    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    options = [
        "--noconftest",
        "-p",
        "pytest_timeout",
        "--capture=no",
        "-vv",  # Otherwise pytest cuts names in two, which hides them from the redactor.
        "--color=no",
        f"--timeout={TEST_MINUTES * 60}",
        "--override-ini=filterwarnings=ignore::pytest.PytestAssertRewriteWarning",
        *(str(Path(__file__).with_name(each)) for each in ("test_promises.py", "live_checks.py")),
    ]
    file = Path(os.environ.get("REPORT") or "live-report.txt").expanduser()
    if file.is_dir() or not os.access(file.parent, os.W_OK):
        sys.exit(f"The report cannot be written to {file}. Name a file with REPORT.")
    place = "another endpoint" if os.environ.get("TPUKIT_ENDPOINT") else "Google Cloud"
    report = Report(live.where | {"cloud": place})
    for name in ("SIGTERM", "SIGHUP"):  # Like Ctrl-C, these lead to the clean-up.
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.default_int_handler)
    try:
        # These go last, so that no argument puts the values of variables in the report.
        tracebacks = ["--tb=short", "--no-showlocals"]
        code = pytest.main([*options, *arguments, *tracebacks], plugins=[live, report])
    finally:
        is_clean = not live.is_confirmed or finish(live, report, file)
    return code or int(not is_clean)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
