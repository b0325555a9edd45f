"""The system host is what the other tests take it for."""

import os
from pathlib import Path

import psutil

import tpukit
from tests.scenes import eventually, small


def said(tpu, command):
    return tpu.run(command, stream=False)[0].stdout.strip()


def traces():
    """The processes, folders and cgroups of this process's system hosts."""
    found = []
    for child in psutil.Process().children():
        if words := [word for word in child.cmdline() if "tpukit-system-" in word]:
            folder = Path(words[0])
            cgroups = [p for p, _, _ in os.walk("/sys/fs/cgroup") if p.endswith(folder.name)]
            found.append(([child, *child.children(recursive=True)], [folder, *map(Path, cgroups)]))
    return found


def test_it_is_a_machine_of_its_own_and_leaves_nothing_behind(system):
    with small().startup_script("id -un >> /var/boots").create() as tpu:
        assert said(tpu, "ps -o comm= 1; id -un; sudo id -un").split() == [
            "systemd",
            "tpukit",
            "root",
        ]
        assert said(tpu, "loginctl show-session $XDG_SESSION_ID -P Service") == "sshd"
        assert said(tpu, "/usr/bin/python3 -V").startswith("Python 3.10.")
        lacks = tpu.run("/usr/bin/python3 -c 'import image_package, pandas'", False, stream=False)
        assert "No module named 'pandas'" in lacks[0].stderr
        assert tpu.run("sudo touch /proc/sys/vm/swappiness", False, stream=False)[0].exit_code
        said(tpu, "echo kept > note; sudo touch /only-on-the-system-host")
        assert not Path("/only-on-the-system-host").exists()

        system.disconnect(tpu.name)
        eventually(lambda: said(tpu, "cat /var/boots || true") == "root")
        system.reboot(tpu.name)
        eventually(lambda: said(tpu, "cat /var/boots") == "root\nroot")
        assert (system.host_folder(tpu.name) / "note").read_text() == "kept\n"
        ((processes, paths),) = traces()
    assert len(paths) == 2
    assert not [path for path in paths if path.exists()]
    eventually(lambda: not [each for each in processes if each.is_running()])


def test_a_plain_vm_is_debian_with_no_pip(system):
    system.image("debian")
    with tpukit.instance("e2-small").zones("us-east5-a") as vm:
        (result,) = vm.run("/usr/bin/python3 -m pip", False, stream=False)
    assert "No module named pip" in result.stderr
