"""The running IPython shell, found without importing IPython."""

from __future__ import annotations

import sys
from typing import Any


def running_shell() -> Any:
    """None outside IPython."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
