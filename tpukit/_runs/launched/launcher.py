"""`launch`: checks a run, sets up its driver VM, and hands the run over.

Until the hand-over the VM is tied to this process, like that of a `with` block, and asks for no
TPU. So a launcher that is killed leaves nothing.
"""

from __future__ import annotations

import contextlib
import math
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import cast

from tpukit._catalog.zones import region_of
from tpukit._cloud import project, storage
from tpukit._cloud.credentials import VmAccount
from tpukit._cloud.target import Target
from tpukit._core import buckets, defaults, driver_history, planning, registry, software_checks
from tpukit._core.backend import Backend, project_settings
from tpukit._core.creation import create
from tpukit._core.fleet import gather
from tpukit._core.handle import resource_of
from tpukit._core.resource import Resource
from tpukit._core.spec import description_of
from tpukit._core.zone_choice import by_stated_quota
from tpukit._hosts.commands.runner import shell_text
from tpukit._kinds._shared.vm_fields import LONGEST_RUN
from tpukit._kinds.instance.handle import Instance
from tpukit._kinds.tpu.description import TpuDescription, google_ends
from tpukit._kinds.tpu.spec import TpuSpec
from tpukit._lifecycle import scratch
from tpukit._model import cost, labels, rules
from tpukit._model.buckets import StoragePath
from tpukit._model.descriptions import Description
from tpukit._model.durations import format_duration, format_moment, moment
from tpukit._model.notices import warn
from tpukit._model.orders import Order, unique_id
from tpukit._model.snapshots import Phase
from tpukit._model.tiers import ON_DEMAND
from tpukit._render.progress import say
from tpukit._runs.freezing import freeze_into
from tpukit._runs.launched import (
    archive,
    driver_spec,
    finding,
    hiding,
    plans,
    records,
    resources,
    roles,
)
from tpukit._runs.launched.plans import Plan
from tpukit._runs.launched.records import FAILED, Record, RecordFile
from tpukit._runs.launched.run import Run
from tpukit._runs.launched.status import judged
from tpukit.errors import ConflictError, InvalidSpecError, RemoteError, TpukitError

_MAX_COUNT = 1_000_000
_LONGEST_NAME = rules.LONGEST_NAME - len(labels.driver_name(""))
_START_SECONDS = 300
_INTERRUPTED = "Its launch was interrupted."


def launch(
    backend: Backend,
    spec: TpuSpec,
    command: object,
    name: str | None,
    max_preemptions: int | None,
    max_failures: int,
) -> Run:
    tpu, text, run_id = _checked(backend, spec, name), shell_text(command), unique_id()
    if max_preemptions is not None:
        rules.count(max_preemptions, "max_preemptions", 0, _MAX_COUNT)
    rules.count(max_failures, "max_failures", 0, _MAX_COUNT)
    defaults.require_running(backend)
    connection, folder, orders = (
        backend.connection,
        tpu.software.buckets[0].url,
        _orders(backend, tpu),
    )
    _require_free_name(backend, folder, str(tpu.name))
    account = tpu.service_account or project.default_service_account(connection)
    roles.require_roles(connection, account, list(tpu.choices()))
    # Someone who may not write there should learn of it before anything is created.
    storage.write(connection, probe := records.files_of(folder, run_id) / records.LOG, b"")
    storage.delete(connection, probe)
    staging = scratch.new_folder(backend.home) / "code-and-tpukit"
    try:
        (staging / plans.CODE).mkdir(parents=True)
        freeze_into(tpu, staging / plans.CODE)
        driver_spec.copy_tpukit(staging / plans.PACKAGE)
        _tell_of_cost(backend, orders[0])
        zones = _zones_for_driver(backend, tpu, orders)
        wanted = driver_spec.describe(tpu, run_id, zones, account, folder)
        vm = cast(Instance, create(backend, wanted, scoped=True))
        resource = resource_of(vm)
        try:
            given = {key: value for key, value in backend.settings.items() if value is not None}
            plan = Plan(
                id=run_id,
                description=driver_spec.tpu_for_driver(tpu, run_id, resource.snapshot.ref.zone),
                command=text,
                max_preemptions=max_preemptions,
                max_failures=max_failures,
                folder=folder,
                driver=resource.snapshot.ref,
                zones=tuple(dict.fromkeys(each.ref.zone for each in orders)),
                owner_label=backend.owner_label,
                target=Target(backend.project, backend.target.endpoint, VmAccount()),
                settings=project_settings() | given | {"progress": True},
                tokens=tuple(hiding.tokens_in_urls(tpu)),
                stored_files=tuple(archive.code_files(tpu, staging / plans.CODE)),
            )
            return _hand_over(backend, vm, plan, staging)
        except BaseException as error:
            resource.exit(error)
            raise
    finally:
        scratch.remove(staging.parent)


def _checked(backend: Backend, spec: TpuSpec, name: str | None) -> TpuDescription:
    """The description, with the run's name and ttl."""
    if not isinstance(spec, TpuSpec):
        raise InvalidSpecError(f"launch() takes a TPU spec, not {type(spec).__name__}.")
    tpu = description_of(spec)
    name = planning.name_for(tpu) if name is None else rules.name(name, "run name")
    tpu = replace(tpu, name=name, ttl=tpu.ttl or backend.profile.ttl)
    if len(name) > _LONGEST_NAME:
        raise InvalidSpecError(f"A run's name has at most {_LONGEST_NAME} characters.")
    if not tpu.software.buckets:
        raise InvalidSpecError(
            "A launched run needs a bucket: its state, logs and outputs must outlive its machines.",
            hint="Add bucket('gs://my-bucket/my-folder') to the spec, or give --bucket.",
        )
    if not tpu.ttl:
        raise InvalidSpecError(
            "A launched run needs a ttl: nobody watches it, so a deadline must end the billing.",
            hint="Add ttl('3d') to the spec, or give --ttl. It includes the wait for capacity.",
        )
    if tpu.ttl > (longest := LONGEST_RUN - driver_spec.SPARE_SECONDS):
        raise InvalidSpecError(f"A launched run's ttl is at most {format_duration(longest)}.")
    if any(each.software.has_local_outputs for each in tpu.choices()):
        raise InvalidSpecError(
            "A launched run cannot copy its outputs to this machine, which may be off.",
            hint="Leave out `to`, so that they go to the bucket, and call run.download() later.",
        )
    if any(each.keep_on_error for each in tpu.choices()):
        say("keep_on_error does not apply to a launched run. Its logs stay in the bucket.")
    return tpu


def _require_expiry(choice: TpuDescription, run_ttl: float) -> None:
    """A slice on Compute Engine waits for capacity until it is deleted, also without `queued()`.

    Google takes a time at which to end it only in the template of an on-demand slice.
    """
    if choice.driver != "slice":
        return
    generation = choice.accelerator.generation
    if choice.tier != ON_DEMAND:
        by_api = "via('tpu-api'), " if generation and generation.api_type else ""
        hint = f"Use {by_api}an on-demand slice, or supervise() on a machine that stays on."
    elif (choice.ttl or run_ttl) < run_ttl:
        hint = "Leave out this alternative's own ttl, so that it carries the run's deadline."
    elif not google_ends(choice):
        hint = "Give it a ttl from 30 seconds to 120 days."
    else:
        return
    raise InvalidSpecError(
        f"A launched run cannot use this {choice.title} slice on Compute Engine: its request has "
        "no expiry, so if the driver VM died, the slice could be granted after the deadline.",
        hint=hint,
    )


def _orders(backend: Backend, tpu: TpuDescription) -> list[Order]:
    """What the driver VM may ask for. Raises what its first create would raise before a call."""
    choices = planning.choose(backend, tpu, ask_google=True)
    for choice, _ in choices:
        software_checks.require_usable(choice)
        _require_expiry(TpuDescription.of(choice), tpu.ttl or 0)
    for risk in dict.fromkeys(risk for choice, _ in choices for risk in choice.warnings()):
        warn(risk)
    waves = buckets.narrowed(planning.plan(backend, choices, {}), [], set())
    waves = by_stated_quota(backend, choices).narrowed(waves, [])
    return [order for wave in waves for order in wave]


def _zones_for_driver(backend: Backend, tpu: TpuDescription, orders: Sequence[Order]) -> list[str]:
    """The TPU's zones, then others of their regions: a zone for TPUs may have no small VMs."""
    subnetwork = tpu.network.subnetwork
    near = [e for e in orders if TpuDescription.of(e.description).network.subnetwork == subnetwork]
    zones = [each.ref.zone for each in near or orders]
    beside = [f"{region_of(zone)}-{letter}" for zone in zones for letter in "bc"]
    allowed = [each for each in beside if not backend.profile.why_refused_in(Description(), each)]
    return list(dict.fromkeys(zones + allowed))


def _require_free_name(backend: Backend, folder: StoragePath, name: str) -> None:
    _ended_record(backend, folder, name)
    listed, _ = gather(backend.context.poller.survey([*registry.drivers("tpu"), "instance"]))
    for each in listed:
        is_vm = each.ref.driver == "instance"
        if each.ref.name != (labels.driver_name(name) if is_vm else name):
            continue
        # A driver VM on its way out, as after a run that has just ended, is waited for.
        earlier = records.load(backend.connection, records.record_url(folder, name))
        is_spent = earlier and earlier[0].ended and each.labels.get(labels.RUN) == earlier[0].id
        if is_vm and earlier and is_spent:
            resources.delete_driver_vm(backend, each.ref, earlier[0].id)
        elif not (
            each.phase is Phase.DELETING
            or (is_vm and backend.context.is_leaving(backend.context.row_for(each)))
        ):
            verb = "cancel" if labels.RUN in each.labels else "down"
            raise ConflictError(
                f"{each.ref} exists, and the run needs that name. Nothing was created.",
                hint=f"Give the run another name, or end that first: tpukit {verb} {name}",
            )


def _ended_record(backend: Backend, folder: StoragePath, name: str) -> tuple[Record, int] | None:
    """The earlier run of that name with its generation, if any. Raises if it still goes on."""
    if not (found := records.load(backend.connection, records.record_url(folder, name))):
        return None
    file = RecordFile(backend.connection, folder, name, found[0].id)
    is_here = found[0].project == backend.project
    if not (judged(backend, file, found[0]) if is_here else found[0]).ended:
        raise ConflictError(
            f"Run {name!r} is still going on in {folder}.",
            hint=f"Follow it with tpukit.attach({name!r}, kind='run'), cancel() it, or use another "
            "name.",
        )
    return found


def _tell_of_cost(backend: Backend, order: Order) -> None:
    estimate = cost.estimate(order.description, order.ref.zone, backend.profile.prices)
    price = "has no known price"
    if estimate.per_hour is not None:
        price = f"costs about {cost.dollars(estimate.per_hour)} an hour"
    say(
        f"The {estimate.what} {price}, and the driver VM ({driver_spec.MACHINE_TYPE}) about "
        f"{cost.dollars(cost.DRIVER_VM_PER_HOUR)} an hour. Keep this machine on while that starts."
    )


def _hand_over(backend: Backend, vm: Instance, plan: Plan, staging: Path) -> Run:
    clock, resource, name = backend.clock, resource_of(vm), str(plan.description.name)
    there = driver_spec.folder_on_vm(plan.id)
    plan.save(staging)
    vm.upload(staging, there, ignore=False)
    program = f"python -m tpukit._runs.launched.driver {there}"
    (tried,) = vm.run(
        f"PYTHONPATH=~/{there}/{plans.PACKAGE} {program} prepare", False, stream=False
    )
    if tried.exit_code:
        said = plan.secrets(tried.stderr.strip())
        raise RemoteError(f"The driver VM cannot do its work, so no TPU was requested. {said}")
    file, record = RecordFile(backend.connection, plan.folder, name, plan.id), None
    try:
        record = _write_record(backend, plan, resource)
        finding.publish(backend, plan.folder)
        last = record.deadline + driver_spec.SPARE_SECONDS
        stored = file.files / records.HISTORY
        driver_history.expect(backend, plan.id, resource.snapshot, stored, last)
        start = shlex.quote(f"{there}/{plans.START}")
        vm.run(f"mv {start}.new {start}", stream=False)
        until = clock.monotonic() + _START_SECONDS
        while not file.read().holder:
            if clock.monotonic() > until:
                log = vm.run(f"tail -n 20 {there}/{plans.LOG}", False, stream=False)[0].stdout
                raise RemoteError(
                    f"The startup script of {vm.name} did not start the driver.\n{log}".strip(),
                    hint="A policy of your project may turn startup scripts off.",
                )
            clock.sleep(0.5)
        _untie(resource)
        record = file.update(lambda old: replace(old, is_launched=not old.outcome))
        if not record.is_launched:
            raise ConflictError(f"Run {name!r} ended before it was launched. {record.reason}")
    except BaseException:
        with contextlib.suppress(TpukitError):
            now = clock.now()
            if (
                record
                and file.update(lambda old: old.decided(now, FAILED, _INTERRUPTED)).is_launched
            ):
                Run(backend, plan.folder, record).cancel()
            file.update(lambda old: replace(old, ended=old.ended or now))
        raise
    resource.before_delete()  # This closes the connection, and forgets the VM's variables.
    say(
        f"Run {name!r} no longer needs this machine. It ends by "
        f"{format_moment(moment(record.deadline))}. To follow it: tpukit logs {name} -f"
    )
    return Run(backend, plan.folder, record)


def _write_record(backend: Backend, plan: Plan, vm: Resource) -> Record:
    """Take the name in the bucket. Of two launchers, only one can."""
    connection, now, tpu = backend.connection, backend.clock.now(), plan.description
    latest = (vm.snapshot.expires or math.inf) - driver_spec.SPARE_SECONDS / 2
    record = Record(
        id=plan.id,
        name=str(tpu.name),
        project=backend.project,
        owner=connection.account,
        command=plan.masked(plan.command.removeprefix("exec -- ")),
        type=tpu.title,
        launched=now,
        deadline=math.floor(min(now + (tpu.ttl or 0), latest)),
        seen=now,
        zones=plan.zones,
        driver_zone=plan.driver.zone,
        driver_per_hour=cost.DRIVER_VM_PER_HOUR,
    )
    earlier, generation = _ended_record(backend, plan.folder, record.name) or (None, 0)
    if earlier:
        kept = records.files_of(plan.folder, earlier.id) / "run.json"
        storage.write(connection, kept, earlier.encoded())
    url = records.record_url(plan.folder, record.name)
    storage.write(connection, url, record.encoded(), if_generation=generation)
    return record


def _untie(vm: Resource) -> None:
    """Let the VM outlive this process. The label goes first, since `reap` would go by it."""
    vm.driver.relabel(vm.refresh().snapshot, {labels.PROCESS: None})
    # The VM deletes itself, so a row here would later look like a leftover.
    vm.context.ledger.remove(vm.context.row_for(vm.refresh().snapshot))
