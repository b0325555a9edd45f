"""What a manifest says of a resource, besides what the resource is to be."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Origin:
    """The document that a description was loaded from.

    Attributes:
        place: Its file and line.
        name: Its ``metadata.name``, which need not be the resource's name.
        project: The one that it names, which goes before the session's.
        abandon: Deleting the manifest leaves the resource.
        allow_stopping: An update may stop the machine.
        after: The kind and name of each document that it depends on.
        unset: Fields that it leaves out, so that no value of theirs is a difference.
        emptied: Lists that it says are to have no item.
        notes: What was translated, for the plan to say.
    """

    place: str = ""
    kind: str = ""
    name: str = ""
    project: str | None = None
    generation: int = 1
    abandon: bool = False
    allow_stopping: bool = False
    after: tuple[tuple[str, str], ...] = ()
    unset: tuple[str, ...] = ()
    emptied: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
