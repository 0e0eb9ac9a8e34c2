"""What setup.py needs: the patched tree, and upstream's metadata as setuptools arguments."""

import configparser
import re
import shutil
from email.parser import Parser
from pathlib import Path
from typing import Any

from . import history, wheels
from .project import Project


BUILD = Path("trl_fork/build")


def stage(project: Project) -> None:
    """Write the patched package and upstream's metadata to `BUILD`, which also clears setuptools' old output."""
    with project.replacing(project.root / BUILD) as folder, history.built(project) as repo:
        shutil.copytree(repo.path / "trl", folder / "src/trl")
        history.lay_over(project, folder / "src")
        wheel = wheels.fetch(project.pin().release)
        (folder / "upstream").mkdir()
        for name in ("METADATA", "entry_points.txt"):
            (folder / "upstream" / name).write_text(wheels.dist_info(wheel, name), encoding="utf-8")


def setup_arguments(project: Project, more_required: list[str], more_extras: dict[str, list[str]]) -> dict[str, Any]:
    folder = project.root / BUILD
    info = Parser().parsestr((folder / "upstream/METADATA").read_text(encoding="utf-8"))
    required = list(more_required)
    extras: dict[str, list[str]] = {name: [] for name in info.get_all("Provides-Extra", [])}
    for line in info.get_all("Requires-Dist", []):
        if match := re.fullmatch(r"""(.*?)(?:;| and) *extra == ["'](.*)["']""", line):
            extras[match[2]].append(match[1])
        else:
            required.append(line)
    for name, requirements in more_extras.items():
        extras.setdefault(name, []).extend(requirements)

    entry_points = configparser.ConfigParser(delimiters=["="])
    entry_points.read(folder / "upstream/entry_points.txt", encoding="utf-8")
    source = folder / "src"
    packages = sorted(
        {".".join(path.parent.relative_to(source).parts) for path in source.rglob("*") if path.is_file()}
    )
    return {
        # pip reinstalls from a git URL only if the version changed, so the version follows the series
        "version": f"{info['Version']}+fork.h{project.digest(with_modules=True)[:10]}",
        "python_requires": info["Requires-Python"],
        "classifiers": info.get_all("Classifier", []),
        "install_requires": required,
        "extras_require": extras,
        "entry_points": {
            group: [f"{name} = {target}" for name, target in entry_points[group].items()]
            for group in entry_points.sections()
        },
        "packages": packages,
        "package_data": {"": ["*", ".*"]},
        "options": {"build": {"build_base": str(BUILD / "setuptools")}, "egg_info": {"egg_base": str(BUILD)}},
    }
