"""The check for real accounts, pointed at the emulator."""

import os
import subprocess
import sys

import pytest

from tests.outside import ROOT
from tests.scenes import A, everything, foreign_node, names


def live(cloud, *arguments, **variables):
    ours = ("PROJECT", "ZONE", "TYPE", "VIA", "CONFIRM")
    inherited = {key: value for key, value in os.environ.items() if key not in ours}
    return subprocess.run(
        [sys.executable, "-m", "tests.contract.live", *arguments],
        cwd=ROOT,
        env=inherited | cloud.environment() | variables,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


@pytest.mark.parametrize(
    ("variables", "said"),
    [
        ({"ZONE": A, "CONFIRM": "yes"}, "off unless you name where"),
        ({"PROJECT": "my-project", "ZONE": A}, "Likely $"),
        ({"PROJECT": "my-project", "ZONE": "us-*", "CONFIRM": "yes"}, "not a pattern"),
        ({"PROJECT": "my-project", "ZONE": A, "TYPE": "tpu7x-8", "CONFIRM": "yes"}, "tpu7x"),
    ],
)
def test_it_sends_nothing_without_a_project_one_zone_a_type_and_a_yes(cloud, variables, said):
    done = live(cloud, **variables)
    assert (bool(done.returncode), said in done.stdout, cloud.calls) == (True, True, [])


def test_it_passes_on_the_smallest_spot_tpu_and_leaves_only_what_was_there(cloud):
    foreign_node(cloud, "bystander")
    done = live(cloud, "-k", "not ttl", PROJECT=cloud.project, ZONE=A, CONFIRM="yes")
    assert done.returncode == 0, done.stdout
    assert done.stdout.index("Likely $") < done.stdout.index("PASSED")
    made = cloud.history()[1:]
    assert f"{len(made)} spot TPUs" in done.stdout
    assert {(node.chips, node.labels["tpukit-ttl"]) for node in made} == {(1, "1200")}
    assert names(everything(cloud)) == ["bystander"]
