"""Wheels made on the spot, so that installing needs no package index."""

import zipfile
from importlib import metadata

from packaging.requirements import Requirement


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def tiny_wheel(folder, name, code, version="1.0"):
    path = folder / f"{name}-{version}-py3-none-any.whl"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(f"{name}.py", code)
        info = f"{name}-{version}.dist-info"
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(
            f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        wheel.writestr(f"{info}/RECORD", "")
    return path


def gather(folder, *names):
    """Pack installed packages, and all that they need, back into wheels."""
    todo, seen = list(names), set()
    while todo:
        package = metadata.distribution(todo.pop())
        if package.name not in seen:
            seen.add(package.name)
            _repack(folder, package)
            needs = map(Requirement, package.requires or ())
            todo += [n.name for n in needs if not n.marker or n.marker.evaluate({"extra": ""})]


def _repack(folder, package):
    info = next(file.parts[0] for file in package.files if file.parts[0].endswith(".dist-info"))
    stem = info.removesuffix(".dist-info")
    tags = [line[5:] for line in package.read_text("WHEEL").splitlines() if line[:5] == "Tag: "]
    with zipfile.ZipFile(folder / f"{stem}-{tags[-1]}.whl", "w", strict_timestamps=False) as wheel:
        for file in package.files:
            if file.parts[0] == "..":
                if file.name == "uv":
                    wheel.write(file.locate(), f"{stem}.data/scripts/uv")
            elif file.suffix != ".pyc" and file.name not in ("RECORD", "INSTALLER", "REQUESTED"):
                wheel.write(file.locate(), str(file))
        wheel.writestr(f"{info}/RECORD", "")
