"""`python -m tests.dashboard.screenshot` takes docs/dashboard.png, with made-up chip figures."""

import os
import random
import tempfile
import time
from pathlib import Path

from playwright.sync_api import expect

import tpukit
from tests.dashboard import lab
from tests.outside import ROOT
from tpukit._hosts.remote import sampler
from tpukit.emulator import Emulator, SimulatedClock

GIB = 2**30
HOURS = 3600


def record_an_hour(cloud, name, hosts, duty_cycle, slow_worker=None):
    dice, now = random.Random(0), time.time()
    for worker in range(hosts):
        path = cloud.host_folder(name, worker) / sampler.file_name(4)
        path.parent.mkdir(exist_ok=True)
        for age in range(HOURS, -600, -sampler.INTERVAL):
            is_slow = worker == slow_worker and age < 1200
            is_saving = 0 < age % 1500 - 600 <= 60
            duty = duty_cycle / (4 if is_saving else 2 if is_slow else 1) + dice.uniform(-2, 2)
            if age > 0:
                sampler.record(path, now - age, [duty, 22 * GIB, 32 * GIB] * 4)
        last = duty_cycle / 2 if worker == slow_worker else duty_cycle + dice.randint(-2, 2)
        cloud.chips(name, duty_cycle=last, hbm_used=22 * GIB, worker=worker)


def set_the_scene(cloud):
    tpukit.tpu("v6e-32").zones("us-east5-a").spot().name("pretrain").ttl("3d").create()
    cloud.clock.advance(3 * HOURS)
    tpukit.tpu("v6e-4").zones("us-east5-b").name("eval").ttl("8h").create()
    cloud.stockout("us-east5-a")
    cloud.clock.advance(time.time() - cloud.clock.now() - 600)
    tpukit.tpu("v5p-32").zones("us-east5-a").spot().queued().name("ablation").ttl("1d").create(
        wait=False
    )
    cloud.clock.advance(time.time() - cloud.clock.now())
    for name in ("pretrain", "eval"):
        cloud.reboot(name)  # The watchdog reports again, after the jump in time.
    time.sleep(10)
    record_an_hour(cloud, "pretrain", 8, 90, slow_worker=5)
    record_an_hour(cloud, "eval", 1, 67)


def main(folder):
    places = {"TPUKIT_HOME": str(folder / "tpukit"), "CLOUDSDK_CONFIG": str(folder / "gcloud")}
    os.environ.update(places)
    with Emulator(clock=SimulatedClock(time.time() - 4.2 * HOURS)) as cloud:
        set_the_scene(cloud)
        cells = ["import tpukit\ntpukit.dashboard()"]
        with lab.notebook(folder, cloud.environment(), cells, device_scale_factor=1.5) as notebook:
            panel = notebook.run_cell(0).locator(".tk-panel")
            expect(panel).to_contain_text("HBM 69%")
            panel.get_by_role("button", name="pretrain").click()
            expect(panel).to_contain_text("Worker 5 is at")
            notebook.page.mouse.move(0, 0)
            area = panel.bounding_box()
            area["height"] = (
                panel.get_by_text("Worker 5 is at").bounding_box()["y"] + 52 - area["y"]
            )
            notebook.page.screenshot(path=ROOT / "docs" / "dashboard.png", clip=area)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        main(Path(temporary))
