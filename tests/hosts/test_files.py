import os
import shutil
import sys
import time
import urllib.request

import pytest

from tests.hosts.sshd import eventually, free_port
from tpukit._hosts.files import transfers
from tpukit._render.output import Console
from tpukit.errors import ConflictError, InvalidSpecError, NotFoundError, RemoteError

PROJECT = {
    ".gitignore": "*.log\nbuild/\n",
    "train.py": "print(1)",
    "a b/$(é)'.txt": "odd",
    "run.log": "",
    "build/out": "",
    "sub/.gitignore": "!keep.log\n/private\n",
    "sub/keep.log": "kept",
    "sub/private": "",
    ".git/config": "",
}
KEPT = {".gitignore", "train.py", "a b/$(é)'.txt", "sub/.gitignore", "sub/keep.log"}


def make(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


def names(root):
    found = {str(path.relative_to(root)) for path in root.rglob("*") if path.is_file()}
    return {name for name in found if not name.startswith(".tpukit/")}


def test_a_folder_goes_to_every_host_without_what_git_ignores(box, servers, tmp_path):
    project = make(tmp_path / "project", PROJECT)
    (project / "train.py").chmod(0o755)
    box.upload(project)
    assert [names(server.home / "project") for server in servers] == [KEPT, KEPT]
    assert os.access(servers[1].home / "project/train.py", os.X_OK)


def test_the_repositorys_rules_hold_in_a_subfolder_unless_they_ignore_it(box, servers, tmp_path):
    project = make(tmp_path / "project", PROJECT | {"sub/other.log": ""})
    box.upload(project / "sub")
    box.upload(project / "build")
    assert names(servers[0].home) == {"sub/.gitignore", "sub/keep.log", "build/out"}


def test_only_changed_files_are_copied_again(box, servers, tmp_path):
    project = make(tmp_path / "project", PROJECT)
    assert box.upload(project).copied == 10
    (project / "train.py").write_text("print(2)")
    (servers[1].home / "project/sub/keep.log").unlink()
    again = box.upload(project)
    assert (again.copied, again.unchanged) == (3, 7)
    assert box.run("python project/train.py")[1].stdout == "2\n"


@pytest.mark.parametrize(
    ("remote", "landed"),
    [(None, "f.bin"), ("new/g", "new/g"), ("new/", "new/f.bin"), ("~/-g", "-g"), (".", "f.bin")],
)
def test_a_file_lands_where_it_is_told(box, servers, tmp_path, remote, landed):
    data = os.urandom(3_000_000)
    (tmp_path / "f.bin").write_bytes(data)
    box.workers(0).upload(tmp_path / "f.bin", remote)
    assert (servers[0].home / landed).read_bytes() == data


def test_a_bad_upload_is_a_clear_error_that_loses_nothing(box, servers, tmp_path):
    with pytest.raises(NotFoundError):
        box.upload(tmp_path / "absent")
    with pytest.raises(InvalidSpecError):
        box.upload("")
    make(servers[0].home, {"project": "mine"})
    project = make(tmp_path / "project", PROJECT)
    with pytest.raises(RemoteError, match="is a file"):
        box.upload(project)
    with pytest.raises(RemoteError, match="cannot be written"):
        box.workers(0).upload(project, "project/inside")
    assert (servers[0].home / "project").read_text() == "mine"


def test_a_download_brings_everything_and_skips_what_is_here(box, servers, tmp_path):
    make(servers[0].home / "out", PROJECT)
    assert box.workers(0).download("out", tmp_path / "got").copied == len(PROJECT)
    assert names(tmp_path / "got") == set(PROJECT)
    assert box.workers(0).download("out", tmp_path / "got").copied == 0


def test_a_download_does_not_overwrite_a_repository(box, servers, tmp_path, capsys):
    make(servers[0].home / "out", {".git/HEAD": "theirs", ".github/a": "", "result": "1"})
    here = make(tmp_path / "here", {".git/HEAD": "mine"})
    box.workers(0).download("out", here)
    assert names(here) == {".git/HEAD", ".github/a", "result"}
    assert (here / ".git/HEAD").read_text() == "mine"
    assert "'.git/'" in capsys.readouterr().err


def test_a_pipe_is_left_out_as_special_and_not_as_ignored(box, tmp_path, capsys):
    project = make(tmp_path / "project", {"a.py": ""})
    os.mkfifo(project / "pipe")
    box.upload(project)
    said = capsys.readouterr().err
    assert "as special files or links that lead outside: 'pipe'" in said
    assert "git ignores" not in said


def test_an_upload_says_what_it_left_out_and_can_send_it(box, servers, tmp_path, capsys):
    project = make(tmp_path / "project", PROJECT | {"build/a/b": "", "__pycache__/a.pyc": ""})
    box.upload(project)
    said = capsys.readouterr().err
    assert "Left out 4 files that git ignores: 'build/', 'run.log', 'sub/private'." in said
    assert "ignore=False" in said
    box.upload(project, ignore=False)
    assert names(servers[0].home / "project") == names(project) - {".git/config"}
    assert "Left out" not in capsys.readouterr().err


def test_delete_removes_only_what_an_upload_sent(box, connect, source, servers, tmp_path):
    sent = ["old.py", "edited", "pkg/a.py", "out/seed", "kind", "big.log", "stays"]
    project = make(tmp_path / "project", dict.fromkeys(sent, "") | {".gitignore": "*.log"})
    host, there = box.workers(0), servers[0].home / "project"
    host.upload(project, ignore=False)
    host.upload(make(tmp_path / "extra", {"other": ""}), "project")
    host.run("cd project; python -c 'import pkg.a'; echo 1 | tee made out/weights")
    host.download("project/made", project / "made")
    host.upload(project)
    host.run("echo 1 > project/edited")
    for name in ("old.py", "edited", "kind", "made"):
        (project / name).unlink()
    shutil.rmtree(project / "pkg")
    shutil.rmtree(project / "out")
    assert host.upload(project).removed == 0
    make(project, {"kind/inner": ""})
    assert connect(source).workers(0).upload(project, delete=True).removed == 4
    kept = {".gitignore", "stays", "big.log", "other", "edited", "made", "out/weights"}
    assert names(there) == kept | {"kind/inner"}
    assert not (there / "pkg").exists()


def test_several_hosts_download_side_by_side(box, tmp_path):
    box.run("echo $TPUKIT_WORKER > result")
    box.download("result", tmp_path)
    assert [(tmp_path / f"worker-{n}/result").read_text() for n in (0, 1)] == ["0\n", "1\n"]
    box.workers(1).download("result", tmp_path / "one")
    assert (tmp_path / "one").read_text() == "1\n"
    with pytest.raises(NotFoundError, match="worker 0-1"):
        box.download("absent", tmp_path / "none")
    assert not (tmp_path / "none").exists()


def test_links_that_lead_outside_are_left_out(box, servers, tmp_path, capsys):
    out = make(servers[0].home / "out", {"real": "x", "../other": "y"})
    for name, target in {"escape": "../other", "latest": "real", "loop": "."}.items():
        (out / name).symlink_to(target)
    box.workers(0).download("out", tmp_path / "got")
    assert names(tmp_path / "got") == {"real", "latest"}
    assert "escape" in capsys.readouterr().err


def test_a_download_does_not_follow_a_local_link_out_of_its_target(box, servers, tmp_path):
    make(servers[0].home / "out", {"first": "x", "sub/file": "new"})
    make(tmp_path, {"elsewhere/file": "old", "got/kept": ""})
    (tmp_path / "got/sub").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(RemoteError, match="outside"):
        box.workers(0).download("out", tmp_path / "got")
    assert (tmp_path / "elsewhere/file").read_text() == "old"
    assert not (tmp_path / "got/first").exists()


@pytest.mark.parametrize("name", ["../up", "a/../../up", "/absolute"])
def test_a_name_that_leaves_the_target_is_refused(tmp_path, name):
    with pytest.raises(RemoteError, match="outside"):
        transfers.check_inside(tmp_path, tmp_path, name, 0)


def test_a_slow_transfer_shows_its_progress(capsys):
    console = Console()
    progress = console.progress("Uploading data")
    progress.total, progress.done = 4_000_000, 1_000_000
    time.sleep(0.6)
    console.drain()
    assert "Uploading data [#####               ] 1.0 MB of 4.0 MB" in capsys.readouterr().err


def test_a_forwarded_port_serves_across_a_drop_until_it_is_closed(box, servers):
    port = free_port()
    make(servers[1].home, {"page": "board"})
    job = box.workers(1).submit([sys.executable, "-m", "http.server", "-b", "127.0.0.1", port])
    eventually(lambda: "Serving" in job.logs())
    fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    with box.workers(1).forward(port) as board:
        assert fetch(f"{board.url}/page").read() == b"board"
        servers[1].disconnect()
        assert fetch(f"{board.url}/page").read() == b"board"
        with pytest.raises(ConflictError):
            box.forward(port, local_port=board.port)
    with pytest.raises(OSError, match="refused"):
        fetch(board.url)


def test_a_checkpoint_that_is_rotated_away_does_not_end_a_download(
    box, servers, tmp_path, monkeypatch
):
    def check(*arguments):
        (servers[0].home / "out" / "1").unlink(missing_ok=True)

    make(servers[0].home / "out", {"1": "old", "2": "new"})
    monkeypatch.setattr(transfers, "check_inside", check)
    box.workers(0).download("out", tmp_path / "here")
    assert [each.name for each in (tmp_path / "here").iterdir()] == ["2"]
