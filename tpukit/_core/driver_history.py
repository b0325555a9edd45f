"""The requests that driver VMs made for this machine's runs, which reach it through a bucket."""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
from dataclasses import asdict, fields, replace
from pathlib import Path
from typing import Any

from tpukit._cloud import storage
from tpukit._core.backend import Backend
from tpukit._model import lives
from tpukit._model.buckets import StoragePath
from tpukit._model.lives import Life
from tpukit._model.snapshots import Ref, Snapshot
from tpukit.errors import NotFoundError, PermissionDeniedError

_LOCK_SECONDS = 1
_RUN_ENDED = "Its run ended."


def encoded(backend: Backend, *, is_final: bool) -> str:
    """A driver VM's history, for the bucket."""
    backend.context.history.flush()
    made = [
        replace(each, reason=_RUN_ENDED) if each.cause == lives.DELETED else each
        for each in backend.context.history.file.lives()
    ]
    return json.dumps({"is_final": is_final, "lives": list(map(asdict, made))})


def expect(backend: Backend, run_id: str, vm: Snapshot, url: StoragePath, until: float) -> None:
    """Note where a driver VM stores its history, and when Google ends that VM."""
    with contextlib.suppress(OSError):
        (notes := _notes(backend)).mkdir(parents=True, exist_ok=True)
        note = json.dumps([str(url), until, vm.ref, vm.uid])
        (draft := notes / f"{run_id}.new").write_text(note, "utf-8")
        os.replace(draft, draft.with_suffix(".json"))


def fetch(backend: Backend) -> None:
    """Add what the driver VMs have stored to this machine's history."""
    for note in _notes(backend).glob("*.json"):
        url, until, vm_ref, vm_uid = json.loads(note.read_bytes())
        stored: dict[str, Any] = {"is_final": False, "lives": []}
        with contextlib.suppress(NotFoundError, PermissionDeniedError):
            stored = json.loads(storage.read(backend.connection, StoragePath.parse(url)))
        with backend.context.history.file.writing(_LOCK_SECONDS) as db:
            for life in map(_life, stored["lives"]):
                known = db.find(life.ref, life.uid)
                # A driver VM that has died cannot report an end that this machine has seen.
                if not known or life.ended or not (known.ended or known.seen > life.seen):
                    db.put(life)
            if stored["is_final"] and (vm := db.find(Ref(*vm_ref), vm_uid)):
                db.put(vm.because(lives.DELETED, _RUN_ENDED))
        if stored["is_final"] or backend.clock.now() > until:
            note.unlink(missing_ok=True)


def _life(plain: dict[str, Any]) -> Life:
    return Life(**{each.name: plain[each.name] for each in fields(Life) if each.name in plain})


def _notes(backend: Backend) -> Path:
    scope = hashlib.sha256(f"{backend.target.endpoint} {backend.project}".encode())
    return backend.home / "driver-histories" / scope.hexdigest()[:16]
