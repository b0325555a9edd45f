"""A Google Cloud stand-in on loopback: a real HTTP server, with real SSH hosts behind it."""

from tpukit._emulator.cloud import EmulatedCloud

__all__ = ["EmulatedCloud"]
