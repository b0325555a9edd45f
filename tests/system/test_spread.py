"""Hosts with a bare Python 3.8 pass an upload on, when only IAP leads to them."""

import hashlib
import random

import tpukit


def test_an_upload_to_a_slice_goes_through_iap_once(system, tmp_path):
    system.image("tensorflow")  # Its Python is 3.8.
    data = random.Random(1).randbytes(4 << 20)
    (tmp_path / "data").write_bytes(data)
    with tpukit.tpu("v4-16").ssh(iap=True) as tpu:
        tpu.upload(tmp_path / "data")
        assert len(data) < sum(each.uploaded for each in system.tunnels()) < 1.1 * len(data)
        found = tpu.run("sha256sum <data; grep -rls 'PRIVATE KEY' /tmp ~ || true", stream=False)
    assert [each.stdout for each in found] == [f"{hashlib.sha256(data).hexdigest()}  -\n"] * 2
