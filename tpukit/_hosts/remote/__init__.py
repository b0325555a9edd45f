"""Code that runs on the hosts, where tpukit is not installed.

Each module travels as source and so imports nothing of tpukit. All but `supervisor`, `kernel` and
`pickling` may run on the image's own Python, so they keep to the standard library of Python 3.8.
"""
