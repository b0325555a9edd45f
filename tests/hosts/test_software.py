import json
import os
import shutil
import sys
from pathlib import Path

import pytest

import tpukit
from tests.hosts.sshd import Spec
from tests.hosts.wheels import gather, tiny_wheel
from tpukit.errors import InvalidSpecError, RemoteError


def test_collections_add_and_only_pip_and_setup_need_hosts():
    spec = Spec().env(A=1, B="x").env(A="2").secrets(B="hunter22").modules(json)
    assert spec._software.env == (("A", "2"),)
    assert "hunter22" not in repr(spec._software)
    assert not spec._software.needs_hosts
    assert spec.setup("true")._software.needs_hosts
    pip = spec.pip("jax[tpu] >= 0.6", "-f https://a").pip("x; os_name == 'posix'")._software.pip
    assert pip == ("jax[tpu] >= 0.6", "-f", "https://a", "x; os_name == 'posix'")


@pytest.mark.parametrize(
    "verb",
    [
        lambda spec: spec.pip(),
        lambda spec: spec.pip(""),
        lambda spec: spec.pip([None]),
        lambda spec: spec.python(3.10),
        lambda spec: spec.python("3.7"),
        lambda spec: spec.workdir("~"),
        lambda spec: spec.workdir("/"),
        lambda spec: spec.workdir(".", extras="a b"),
        lambda spec: spec.workdir(".", install=False, extras=["tpu"]),
        lambda spec: spec.setup(" "),
        lambda spec: spec.env(**{"A;B": "x"}),
        lambda spec: spec.secrets(KEY=None),
        lambda spec: spec.secrets(KEY="hunter22\0"),
        lambda spec: spec.secrets(KEY="hunter22").env(KEY="x"),
        lambda spec: spec.modules("not-a-name.py"),
        lambda spec: spec.ssh(jump="-oProxyCommand=x"),
        lambda spec: spec.ssh(jump="a", proxy_command="b"),
        lambda spec: spec.ssh(timeout=0),
    ],
)
def test_a_bad_value_raises_at_the_verb(verb):
    with pytest.raises(InvalidSpecError) as caught:
        verb(Spec())
    assert "hunter22" not in str(caught.value)


def test_setup_runs_once_and_attaching_again_adds_only_what_is_new(connect, source, servers):
    spec = Spec().env(WORD="a").setup("echo $WORD >> steps")
    connect(source, spec)._prepare_hosts()
    connect(source, spec.setup("echo b >> steps"))._prepare_hosts()
    assert [(server.home / "steps").read_text() for server in servers] == ["a\nb\n"] * 2


def test_a_failed_setup_quotes_its_output_and_is_tried_again(connect, source, servers):
    spec = Spec().secrets(KEY="hunter22").setup('echo "no $KEY"; test -e fixed')
    with pytest.raises(RemoteError, match=r"(?s)failed with code 1.*no \*\*\*"):
        connect(source, spec)._prepare_hosts()
    for server in servers:
        (server.home / "fixed").touch()
    connect(source, spec)._prepare_hosts()
    assert "hunter22" not in (servers[0].home / ".tpukit/setup.log").read_text()


def test_a_host_that_comes_back_with_an_empty_disk_is_set_up_again(connect, source, servers):
    box = connect(source, Spec().setup("echo x >> count"))
    box.run("true")
    shutil.rmtree(servers[0].home)
    servers[0].home.mkdir()
    for server in servers:
        server.disconnect()
    box.probe()
    assert [each.stdout for each in box.run("cat count")] == ["x\n"] * 2


def test_pip_installs_on_the_host_alone_and_only_once(cloud, tmp_path):
    wheel = tiny_wheel(tmp_path, "only_there", "VALUE = 7")
    spec = tpukit.tpu("v6e-4").name("box").pip("--no-index", wheel)
    with spec.create() as tpu:
        log = cloud.host_folder("box", 0) / ".tpukit/setup.log"
        installed = log.read_text()
        assert tpu.run("python -c 'import only_there as m; print(m.VALUE)'")[0].stdout == "7\n"
        spec.create()
        assert log.read_text() == installed
    with pytest.raises(ImportError):
        __import__("only_there")


def test_a_bare_host_gets_uv_and_an_environment_with_this_python(cloud, tmp_path):
    gather(tmp_path, "uv", "pip", "ipykernel", "cloudpickle")
    tiny_wheel(tmp_path, "only_there", "VALUE = 7")
    # The image's own Python comes first, and this version is left for uv to find.
    here = Path(os.path.realpath(sys.executable)).parent
    older = sorted(Path.home().glob(".pyenv/versions/3.10.*/bin"))[:1]
    path = os.pathsep.join(map(str, [*older, here, "/usr/bin", "/bin"]))
    if shutil.which("uv", path=path):
        pytest.skip("uv is installed for the whole machine, so no host here lacks it")
    cloud.bare_hosts()
    offline = {"PIP_NO_INDEX": "1", "UV_OFFLINE": "1", "UV_PYTHON_DOWNLOADS": "never"}
    spec = tpukit.tpu("v6e-4").name("box").pip("only_there")
    with spec.env(PATH=path, PIP_FIND_LINKS=tmp_path, UV_FIND_LINKS=tmp_path, **offline) as tpu:
        state = cloud.host_folder("box", 0) / ".tpukit"
        assert (state / "uv/bin/uv").exists()
        seen = tpu.call(lambda: (sys.prefix, sys.version_info[:2], __import__("only_there").VALUE))
        assert seen == [(str(state / "env"), sys.version_info[:2], 7)]
        assert tpu.run("command -v python")[0].stdout == f"{state}/env/bin/python\n"
