"""What pip() and workdir() make of their input, before anything is created."""

import itertools

import pytest
from packaging.requirements import InvalidRequirement, Requirement

import tpukit
from tests.hosts.wheels import write_files
from tests.scenes import small
from tpukit._hosts.setup.pip_arguments import is_requirement
from tpukit.errors import InvalidSpecError

PROJECT = '[project]\nname = "p"\nversion = "1"\n'
POETRY = '[tool.poetry]\npackage-mode = false\n[tool.poetry.dependencies]\njax = "^0.6"\n'
LOCK = """package = [
  {name = "p", version = "1", metadata.requires-dist = [{name = "a"}]},
  {name = "a", version = "1"},
  {name = "c", version = "1"},
]"""


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["jax flax"], ["jax", "flax"]),
        ([["jax", "flax"], "optax"], ["jax", "flax", "optax"]),
        (["jax >= 0.6, < 1 flax"], ["jax >= 0.6, < 1", "flax"]),
        (["!pip install -qU 'jax[tpu]>=0.6'"], ["-q", "-U", "jax[tpu]>=0.6"]),
        (
            ["jax \\\r\n  --find-links=https://a/b  # TPU\r\nflax"],
            ["jax", "-f", "https://a/b", "flax"],
        ),
        (["a \"b; os_name == 'posix'\""], ["a", "b; os_name == 'posix'"]),
        (
            ["a @ git+https://h/a@v1#subdirectory=s b"],
            ["a @ git+https://h/a@v1#subdirectory=s", "b"],
        ),
        (["-r", "r.txt", "-c c.txt"], ["-r", "{}/r.txt", "-c", "{}/c.txt"]),
        (["-e .[a,b]"], ["-e", "{}[a,b]"]),
        (["-f my wheels"], ["-f", "{}/my wheels"]),
        ([".", "a-1.tar.gz", "sub/b"], ["{}", "{}/a-1.tar.gz", "{}/sub/b"]),
        (["a[x] @ file:///b%20c"], ["/b c[x]"]),
        (["./a.whl; os_name == 'posix'"], ["{}/a.whl ; os_name == 'posix'"]),
    ],
)
def test_pip_takes_what_follows_pip_install(sim, tmp_path, given, words):
    (tmp_path / "my wheels").mkdir()
    assert small().pip(*given)._software.pip == tuple(each.format(tmp_path) for each in words)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("-r", "needs a value"),
        ("jax --no-indx", "Did you mean --no-index"),
        ("jax --target x", "would not install into"),
        ("'jax", "never closed"),
        ("numpy=1.2", "=="),
        ("https://me:hunter22@h/a.whl 'b", r"\*\*\*@h"),
    ],
)
def test_words_that_pip_would_refuse_raise_at_the_verb(sim, text, cause):
    with pytest.raises(InvalidSpecError, match=cause):
        small().pip(text)


def assert_refused(sim, spec, cause):
    (finding,) = [each for each in spec.check() if each.status == "failed"]
    assert cause in f"{finding.detail} {finding.fix}"
    with pytest.raises(InvalidSpecError) as caught:
        spec.create()
    assert cause in str(caught.value)
    assert not sim.history()


@pytest.mark.parametrize(
    ("words", "files", "cause"),
    [
        ("-r r.txt", {}, "r.txt does not exist"),
        ("-r r.txt", {"r.txt": "\n-r a/b.txt", "a/b.txt": "-c c.txt"}, "a/c.txt does not exist"),
        ("-r r.txt", {"r.txt": "-r r.txt"}, "includes itself"),
        ("-r r.txt", {"r.txt": "# conda\nnumpy=1.2=py_0"}, "r.txt, line 2"),
        ("-r r.txt", {"r.txt": "a @ file:///croot/a/work"}, "/croot/a/work does not exist"),
        ("-r r.txt", {"r.txt": "pywin32==306".encode("utf-16")}, "does not exist for Linux"),
        ("-r r.txt", {"r.txt": "-i https://${TOKEN}@h\na"}, "secrets(TOKEN=...)"),
        ("./r.txt", {"r.txt": "a"}, "pip('-r r.txt')"),
        ("-e .", {}, "neither a pyproject.toml nor a setup.py"),
        (".", {"pyproject.toml": "[project"}, "not valid TOML"),
        (".", {"pyproject.toml": "\ufeff" + PROJECT}, "byte order mark"),
        ("-f wheels a", {}, "wheels does not exist"),
        ("-i ./simple a", {"simple/a/index.html": ""}, "cannot reach the index"),
        ("--no-index -f w absent", {"w/absent-1-py3-none-win_amd64.whl": ""}, "of: absent"),
        ("--no-index -f w absent>1", {"w/absent-1-py3-none-any.whl": ""}, "of: absent>1"),
        ("a.whl", {"a.whl": ""}, "not named as a wheel"),
        ("a-1-py3-none-win32.whl", {"a-1-py3-none-win32.whl": ""}, "not for Linux"),
        ("a-1-cp39-cp39-linux_x86_64.whl", {"a-1-cp39-cp39-linux_x86_64.whl": ""}, "python('3.9')"),
        ("--group test", {"pyproject.toml": PROJECT}, "no dependency group 'test'"),
    ],
)
def test_an_install_that_cannot_work_costs_no_tpu(sim, tmp_path, words, files, cause):
    write_files(tmp_path, files)
    assert_refused(sim, small().pip(words), cause)


@pytest.mark.parametrize(
    ("files", "extras", "cause"),
    [
        ({}, (), "does not exist"),
        ({"a.py": ""}, "tpu", "has no extras"),
        ({"pyproject.toml": PROJECT + "optional-dependencies.gpu = []"}, "tpu", "It has: gpu"),
        ({"pyproject.toml": PROJECT + 'requires-python = "~=3.9.2"'}, (), "python('3.9')"),
        ({"pyproject.toml": PROJECT + 'dependencies = "jax"'}, (), "a list of texts"),
        ({"pyproject.toml": PROJECT + 'dependencies = ["a"]', "uv.lock": ""}, (), "uv lock"),
        ({"pyproject.toml": "[tool.ruff]", "requirements.txt": "a b"}, (), "line 1"),
        (
            {"pyproject.toml": PROJECT + 'dependencies = ["a"]\n[tool.uv.sources]\na.path = "/a"'},
            (),
            "which the hosts cannot have",
        ),
        ({"pyproject.toml": PROJECT + 'dependencies = ["a[b]"]', "uv.lock": LOCK}, (), "uv lock"),
        ({"pyproject.toml": PROJECT + 'dependencies = ["c"]', "uv.lock": LOCK}, (), "uv lock"),
        ({"pyproject.toml": PROJECT + '[tool.uv]\nrequired-version = "0.5.1"'}, (), "needs uv"),
        ({"pyproject.toml": POETRY}, (), "no plain list"),
    ],
)
def test_a_project_that_cannot_work_costs_no_tpu(sim, tmp_path, files, extras, cause):
    write_files(tmp_path / "p", files)
    assert_refused(sim, small().workdir("p", extras=extras), cause)


def test_check_warns_of_a_jax_that_would_not_use_the_chips(sim, tmp_path):
    write_files(tmp_path, {"requirements.txt": "flax\n"})

    def status(spec):
        return [each.status for each in spec.check() if each.check == "software"]

    assert status(small().workdir(".")) == ["warning"]
    assert status(small().workdir(".").pip("jax[tpu]")) == ["passed"]


def test_a_path_that_a_startup_script_may_make_is_left_to_the_hosts(sim):
    spec = small().pip("-f /mnt/made-at-boot a")
    assert not spec.check().ok
    assert spec.startup_script("mount-it").check().ok
    assert not spec.startup_script("mount-it").pip("-r misspelt.txt").check().ok


def test_a_manifest_keeps_the_python_and_says_that_it_leaves_out_the_folder(sim, tmp_path):
    spec = small().name("box").python("3.12").pip("jax -U").workdir(".", extras="tpu")
    assert f"{tmp_path} with the extras tpu" in spec._repr_html_()
    text = spec.to_manifest()
    assert "to add again after loading: workdir()" in text
    assert str(tmp_path) not in text
    (tmp_path / "box.yaml").write_text(text)
    (loaded,) = tpukit.manifests.load(tmp_path / "box.yaml")
    assert (loaded._software.python, loaded._software.pip) == ("3.12", ("jax", "-U"))


def test_a_requirements_file_without_its_option_is_not_taken_for_a_package():
    with pytest.raises(InvalidSpecError, match=r"write -r requirements-tpu\.txt"):
        small().pip("requirements-tpu.txt")


def test_a_limit_that_the_hosts_could_not_read_costs_no_tpu(sim):
    assert_refused(sim, small().setup("true").env(TPUKIT_SETUP_WAIT="30m"), "in seconds")


@pytest.mark.parametrize(
    "files",
    [
        {"requirements.txt": "flax==1 --config-settings=a=b -f https://a/b --hash=sha256:0"},
        {"pyproject.toml": PROJECT, "uv.lock": "version = 1", "requirements.txt": "flax"},
        {"pyproject.toml": POETRY, "requirements.txt": "flax"},
        {"pyproject.toml": PROJECT + 'dynamic = ["dependencies"]', "requirements.txt": "flax"},
        {"pyproject.toml": PROJECT + 'dependencies = ["flax"]\n[tool.poetry]\npackage-mode=false'},
    ],
)
def test_dependencies_are_found_wherever_the_project_lists_them(sim, tmp_path, files):
    write_files(tmp_path, files)
    (finding,) = [each for each in small().workdir(".").check() if each.check == "software"]
    assert "The project needs JAX" in finding.detail


def test_a_requirement_is_what_packaging_says_it_is():
    def is_valid(text):
        try:
            return bool(Requirement(text))
        except InvalidRequirement:
            return False

    names = ["jax", "a.b-c_9", "9", "a--b", "a-", "-a", "é", ""]
    extras = ["", "[tpu]", "[a,b-c]", "[]", "[a,]", "[a", "[-]"]
    bounds = ["", ">=0.6", "==1,!=1.2", "<2", "=1", "==", "==1.", "~=1", "==\N{SUPERSCRIPT TWO}"]
    texts = list(map("".join, itertools.product(names, extras, bounds, ["", ",", "\n"])))
    assert [text for text in texts if is_requirement(text) != is_valid(text)] == []
