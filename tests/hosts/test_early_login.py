"""The calls between READY and the first login."""

from tests.scenes import small


def test_the_login_does_not_wait_for_the_ttls_label(cloud):
    cloud.delay(update=2)
    with small().ttl("1h").setup("touch done") as tpu:
        assert tpu.expires_at
        calls = [(call.method, call.path.rpartition("/")[0], call.path) for call in cloud.calls]
        tpu.run("rm done")
    (login,) = [n for n, call in enumerate(calls) if call[2].endswith(":getGuestAttributes")]
    assert any(folder.endswith("/operations") for _, folder, _ in calls[login:])
    assert [method for method, *_ in calls].count("PATCH") == 1
