"""check() reads the firewall before it says that SSH is in reach."""

import pytest

from tests.scenes import small

SSH = [{"IPProtocol": "tcp", "ports": ["22"]}]
ALLOW = {"name": "in", "allowed": SSH}
DENY = {"name": "out", "denied": [{"IPProtocol": "all"}]}


def firewall(spec):
    (finding,) = [each for each in spec.check() if each.check == "firewall"]
    return finding


def test_the_default_network_lets_ssh_in(sim):
    finding = firewall(small())
    assert (finding.status, "default-allow-ssh" in finding.detail) == ("passed", True)


def test_a_network_of_ones_own_has_no_rule_and_the_fix_makes_one(sim):
    sim.add_network("lab")
    finding = firewall(small().network("lab"))
    assert finding.status == "warning"
    assert "--network=lab --allow=tcp:22" in finding.fix


@pytest.mark.parametrize(
    ("rules", "status"),
    [
        ([{"name": "in", "allowed": [{"IPProtocol": "tcp", "ports": ["80", "1-1024"]}]}], "passed"),
        ([{"name": "in", "allowed": [{"IPProtocol": "tcp", "ports": ["222"]}]}], "warning"),
        ([{"name": "in", "allowed": [{"IPProtocol": "udp"}]}], "warning"),
        ([ALLOW | {"disabled": True}], "warning"),
        ([ALLOW | {"direction": "EGRESS"}], "warning"),
        ([ALLOW | {"sourceRanges": ["35.235.240.0/20"]}], "unknown"),
        ([ALLOW | {"targetTags": ["ssh"]}], "passed"),
        ([ALLOW | {"targetTags": ["web"]}], "warning"),
        ([ALLOW | {"targetServiceAccounts": ["a@example.org"]}], "passed"),
        ([ALLOW | {"targetServiceAccounts": ["b@example.org"]}], "warning"),
        ([ALLOW, DENY], "warning"),
        ([ALLOW | {"priority": 999}, DENY], "passed"),
    ],
)
def test_the_rules_are_read_as_google_applies_them(sim, rules, status):
    sim.firewall(*rules, clear=True)
    sim.page_size(1)
    assert firewall(small().tags("ssh").service_account("a@example.org")).status == status


def test_rules_that_cannot_be_read_are_unknown(sim):
    sim.fail(403, path="/firewalls", times=None)
    assert firewall(small()).status == "unknown"
