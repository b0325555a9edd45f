"""Frozen descriptions with their rules, snapshots and events. Nothing here does I/O."""
