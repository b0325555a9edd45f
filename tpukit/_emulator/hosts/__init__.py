"""Emulated VMs: each a folder, a set of local processes and an SSH server."""
