"""Shows a docstring's example as code, and each attribute's description under its own heading."""

import re
import textwrap
from typing import Any

import griffe

EXAMPLE = re.compile(r"(?m)^Example::?\n+((?:(?: .*)?(?:\n|\Z))+)")


class Layout(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring:
            obj.docstring.value = EXAMPLE.sub(
                lambda found: f"```python\n{textwrap.dedent(found[1]).strip()}\n```\n\n",
                obj.docstring.value,
            )

    def on_class_members(self, *, cls: griffe.Class, **kwargs: Any) -> None:
        for section in cls.docstring.parse("google", warnings=False) if cls.docstring else ():
            if section.kind is griffe.DocstringSectionKind.attributes:
                for each in section.value:
                    if each.name in cls.members:
                        member = cls.members[each.name]
                        member.docstring = griffe.Docstring(each.description, parent=member)
