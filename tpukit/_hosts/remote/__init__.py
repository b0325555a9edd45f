"""Code that runs on the hosts, where tpukit is not installed.

Each module travels as source and so imports nothing of tpukit. Any may run on Python 3.8. The
kernel's modules, which `_hosts/engines.py` lists, have ipykernel and cloudpickle; the others keep
to the standard library.
"""
