"""The working folder and the variables, on emulated hosts."""

import os
import shutil
import time
from pathlib import Path

import pytest

import tpukit
from tests.hosts.wheels import tiny_wheel, write_files
from tests.scenes import small
from tpukit._hosts.remote import files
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


def test_what_is_downloaded_into_the_folder_goes_back_only_to_another_tpu(cloud, lab):
    with tpukit.tpu("v6e-16").workdir(lab) as tpu:
        tpu.run("mkdir out; echo $TPUKIT_WORKER > out/log")
        tpu.download("out", lab / "out")
        tpu.workers(3).download("out", lab / "out")
        tpu.workers(0).run("echo 'SIZE = 22' > model.py")
        tpu.workers(0).download("model.py", lab)
        seen = [each.stdout for each in tpu.run("ls out; cat out/log model.py", stream=False)]
        assert seen == [f"log\n{worker}\nSIZE = 22\n" for worker in range(4)]
    with small().workdir(lab) as tpu:
        assert said(tpu, "cat out/log") == "3"


def test_an_edit_arrives_though_this_machines_clock_is_behind(cloud, lab):
    with small().workdir(lab) as tpu:
        tpu.run("echo changed > model.py")
        write_files(lab, {"model.py": "SIZE = 22\n"})
        os.utime(lab / "model.py", (1e9, 1e9))
        assert said(tpu, "cat model.py") == "SIZE = 22"


def test_a_file_that_goes_while_it_is_sent_costs_no_tpu(cloud, lab, monkeypatch):
    def chunks(root, entry, read=files.chunks):
        (lab / "old" / "gone.py").unlink(missing_ok=True)
        return read(root, entry)

    write_files(lab, {"old/gone.py": "draft"})
    monkeypatch.setattr(files, "chunks", chunks)
    with small().workdir(lab) as tpu:
        assert said(tpu, "cat model.py; ls old") == "SIZE = 1"


@pytest.mark.parametrize(("variable", "is_early"), [("RATE", True), ("SSL_CERT_FILE", False)])
def test_python_is_fetched_during_the_upload_unless_its_files_may_be_needed(
    cloud, lab, monkeypatch, variable, is_early
):
    def chunks(root, entry, read=files.chunks):
        if entry[0] == "model.py":
            deadline = time.monotonic() + (60 if is_early else 1.5)
            while not has_begun() and time.monotonic() < deadline:
                time.sleep(0.05)
            seen.append(has_begun())
        return read(root, entry)

    def has_begun():
        return any(Path(cloud.folder).glob("*/home/.tpukit/sources.json"))

    seen = []
    monkeypatch.setattr(files, "chunks", chunks)
    with small().workdir(lab).env(**{variable: "certificates.pem"}):
        assert has_begun()
    assert seen == [is_early]


def test_scripts_that_windows_saved_run_and_what_stays_behind_is_said_once(cloud, lab, capsys):
    script = "\ufeff#!/bin/bash\r\nset -e\r\necho made >> made\r\n".encode()
    write_files(lab, {"go.sh": script, ".gitignore": "data\nuv.lock", "data": "", "uv.lock": "1"})
    with small().workdir(lab).setup("./go.sh") as tpu:
        write_files(lab, {"model.py": "SIZE = 22\n"})
        assert said(tpu, "bash go.sh; cat made uv.lock") == "made\nmade\n1"
    assert (lab / "go.sh").read_bytes() == script
    assert capsys.readouterr().err.count("that git ignores: 'data'") == 1


def test_copied_outputs_stay_behind_without_a_notice(cloud, lab, capsys):
    write_files(lab, {".gitignore": "data", "data": ""})
    with small().workdir(lab).outputs("out", to=lab / "results") as tpu:
        assert said(tpu, "find . -path './results/*' -type f") == ""
    assert "Left out 1 file that git ignores: 'data'. " in capsys.readouterr().err


def test_a_line_that_fails_in_a_script_file_is_shown(cloud, lab, capsys):
    write_files(lab, {"prepare.sh": "true\nfetch-corpus\necho ready\n"})
    small().workdir(lab).setup("bash prepare.sh").create().delete()
    assert "line 2 of prepare.sh (`fetch-corpus`) failed with code 127" in capsys.readouterr().err


def test_after_a_failed_install_other_commands_still_run(cloud, lab, capsys):
    with small().workdir(lab).env(PIP_NO_INDEX=1) as tpu:
        write_files(lab, {"requirements.txt": "absent-package\n"})
        with pytest.raises(RemoteError, match="absent-package"):
            tpu.run("true")
        assert "absent-package" in said(tpu, "cat ~/.tpukit/setup.log")
        assert "The set-up has failed" in capsys.readouterr().err
        with pytest.raises(RemoteError, match="absent-package"):
            tpu.run("python model.py")
        write_files(lab, {"requirements.txt": ""})
        tpu.run("python model.py")
