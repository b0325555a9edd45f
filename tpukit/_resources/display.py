"""How specs and handles show themselves in a notebook."""


class SpecDisplay:
    __slots__ = ()


class HandleDisplay:
    pass
