"""The dashboard and the live card, from core ipywidgets."""

from tpukit._widgets.dashboard import Dashboard, dashboard_of

__all__ = ["Dashboard", "dashboard_of"]
