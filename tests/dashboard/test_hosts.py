import pytest

import tpukit


@pytest.fixture
def cloud():
    """In real time, since these log in."""
    with tpukit.emulator.Emulator(startup_scripts=False) as emulator:
        yield emulator


def test_a_click_probes_the_hosts_and_another_follows_a_jobs_log(show, cloud):
    with tpukit.tpu("v6e-16").name("run").ttl("1h") as tpu:
        screen = show()
        screen.click("Open run")
        assert "probed" not in screen.text
        screen.click("Probe hosts")
        screen.wait_for("probed at")
        assert screen.text.count("disk free") == 4
        screen.click("Job log")
        screen.wait_for("It has no jobs")

        tpu.submit('echo "<b>$HOME"; until [ -e ~/go ]; do sleep 0.1; done; echo last', name="fit")
        try:
            screen.click("Job log")
            screen.wait_for(f"◐ running <b>{cloud.host_folder('run', 0)}")
            screen.set("Worker", 3)
            screen.wait_for(f"<b>{cloud.host_folder('run', 3)}")
        finally:
            tpu.run("touch ~/go")
        screen.wait_for("● succeeded")
        assert screen.text.endswith("last")
