"""Acquiring, watching and tearing down, written once for every kind of resource."""
