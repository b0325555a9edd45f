"""A large argument reaches hosts with Python 3.8, and no other user of theirs can read it."""

import random
import zlib

import tpukit


def test_a_large_argument_goes_through_iap_once(system):
    system.image("tensorflow")  # Its Python is 3.8.
    data = random.Random(1).randbytes(8 << 20)
    with tpukit.tpu("v4-16").ssh(iap=True).spot() as tpu:
        tpu.call(int)
        before = sum(each.uploaded for each in system.tunnels())
        assert tpu.call(zlib.crc32, data) == [zlib.crc32(data)] * 2
        assert sum(each.uploaded for each in system.tunnels()) - before < 1.1 * len(data)
        # The folder, if it is open to other users, and any argument that is left in it.
        search = "find ~/.tpukit/engine -name engine -perm /077 -o -name 'arguments-*'"
        assert [each.stdout for each in tpu.run(search, stream=False)] == [""] * 2
