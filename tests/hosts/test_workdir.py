"""The working folder and the variables, on emulated hosts."""

import shutil

import pytest

import tpukit
from tests.hosts.wheels import tiny_wheel, write_files
from tests.scenes import small
from tpukit.errors import RemoteError


def said(tpu, command, **options):
    return tpu.run(command, stream=False, **options)[0].stdout.strip()


@pytest.fixture
def lab(tmp_path):
    return write_files(tmp_path / "lab", {"model.py": "SIZE = 1\n", "old/gone.py": ""})


def test_edits_and_deletions_reach_every_host_and_what_hosts_made_stays(cloud, lab):
    write_files(lab, {".gitignore": "data\n", "data/big": "", "venv/pyvenv.cfg": "", "venv/x": ""})
    with tpukit.tpu("v6e-16").workdir(lab) as tpu:
        assert said(tpu, "basename $PWD; ls").split() == ["lab", "model.py", "old"]
        tpu.run("mkdir out; echo 1 > out/log; echo 1 > old/made")
        tpu.workers(0).download("out", lab / "out")
        tpu.run("echo 22 > out/log")

        write_files(lab, {"model.py": "SIZE = 22\n"})
        shutil.rmtree(lab / "old")
        seen = tpu.run("cat model.py out/log; ls old", stream=False)
        assert [each.stdout for each in seen] == ["SIZE = 22\n22\nmade\n"] * 4

        shutil.rmtree(lab / "out")
        write_files(lab, {"model.py": "SIZE = 333\n"})
        job = tpu.submit("cat model.py out/log")
        job.wait()
        assert "SIZE = 333" in job.logs()
        assert said(tpu, "cat out/log") == "22"


def test_a_call_starts_in_the_folder_and_sees_an_edit(cloud, lab):
    def size():
        import model

        return model.SIZE

    with small().workdir(lab) as tpu:
        assert tpu.call(size) == [1]
        write_files(lab, {"model.py": "SIZE = 22\n"})
        assert tpu.call(size) == [22]


def test_logins_inside_the_folder_stay_here(cloud, lab, monkeypatch):
    write_files(lab, {".config/credentials.db": ""})
    monkeypatch.setenv("CLOUDSDK_CONFIG", str(lab / ".config"))
    with small().workdir(lab) as tpu:
        assert said(tpu, "ls -A").split() == ["model.py", "old"]


def test_requirements_are_installed_again_when_they_change(cloud, lab):
    (lab / "wheels").mkdir()
    for name in ("first", "second"):
        tiny_wheel(lab / "wheels", name, "")
    write_files(lab, {".gitignore": "*.whl", "requirements.txt": "--no-index\n-f wheels\nfirst\n"})
    with small().workdir(lab) as tpu:
        with pytest.raises(RemoteError, match="No module named 'second'"):
            said(tpu, "python -c 'import first, second'")
        write_files(lab, {"requirements.txt": "--no-index\n-f wheels\nsecond\n"})
        said(tpu, "python -c 'import second'")


def test_an_emulated_host_with_no_build_tools_still_imports_the_package(cloud, lab, capsys):
    built = '[build-system]\nrequires = ["absent"]\n[project]\nname = "p"\nversion = "1"\n'
    write_files(lab, {"pyproject.toml": built, "src/p/__init__.py": "print(7)"})
    with small().workdir(lab).env(PIP_NO_INDEX=1) as tpu:
        assert said(tpu, "cd /; python -c 'import p'") == "7"
    assert "Its commands and its metadata are missing" in capsys.readouterr().err


def test_attach_from_another_machine_keeps_env_and_folder_but_no_secret(cloud, lab):
    home = cloud.folder / "tpukit"
    spec = small().name("box").workdir(lab).secrets(KEY="hunter22")
    with spec.env(RUN="it's", HEADER="Bearer hunter22"):
        kept = [*(home / "env").iterdir(), cloud.host_folder("box", 0) / ".tpukit/work.json"]
        assert not any("hunter22" in each.read_text() for each in kept)
        shutil.rmtree(home / "env")
        attached = tpukit.attach("box")
        attached.upload(__file__, "sent")
        assert said(attached, 'echo "${PWD##*/},$RUN,$KEY"; ls sent') == "lab,it's,\nsent"


def test_attach_keeps_the_env_of_a_handle_that_never_reached_its_hosts(cloud):
    home = cloud.folder / "tpukit"
    with small().name("box").env(RUN="first").create():
        assert said(tpukit.attach("box"), "echo $RUN") == "first"
    assert not list((home / "env").iterdir())
    with small().name("box").create():
        assert said(tpukit.attach("box"), "echo $RUN") == ""


def test_a_variable_that_names_itself_extends_the_hosts_and_others_stay_text(cloud):
    variables = {"PATH": "~/a b:$(id):${PATH}", "MY_PATH": "/x:$MY_PATH", "TEXT": "$HOME `id`"}
    with small().name("box").env(**variables) as tpu:
        path, *others = said(tpu, "printenv PATH MY_PATH TEXT").splitlines()
        assert f":{cloud.host_folder('box', 0)}/a b:$(id):/" in path
        assert others == ["/x", "$HOME `id`"]
        tpu.submit("ls").wait()
