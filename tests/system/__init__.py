"""Tests on a host that is as unkind as a TPU VM, by way of the `system` fixture.

It has real systemd, sshd, PAM, sudo and apt's locks, and none of the client's packages. The login
is `tpukit`, which is not root. It runs in namespaces of its own on a throw-away disk, so only here
may a test use sudo, systemctl or pkill, or fill a disk. Its network is the test's loopback.

`.ci/system-host` builds it. Run the tests as root, where loopback is the only network:

    unshare --net bash -c 'ip link set lo up && make test ARGS=tests/system'

`system.image(name, disk="4g")` chooses what later hosts boot:

    tpu         Python 3.10 with pip, and neither ensurepip nor `python`. The default
    tensorflow  The same with Python 3.8
    debian      Debian 12's Python 3.11, with no pip

Each image's Python can import `image_package`. The startup script runs as root, from
google-startup-scripts.service. `system.reboot`, `disconnect` and `host_folder` work.

pip and uv on the hosts are pointed at `system.index`, which serves the wheels that the lists
wheels-*.txt name, and Python 3.11 and 3.12 for uv to download. After changing a list, run
`.ci/system-host` again. The index can be told to fail.
"""
