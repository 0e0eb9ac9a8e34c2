"""Build the distribution `trl`: the pinned release with the patch series applied."""

import sys
from pathlib import Path

from setuptools import setup


sys.path.insert(0, str(Path(__file__).resolve().parent))

from scripts.series import SeriesError, package, vendor  # noqa: E402
from scripts.series.project import Project  # noqa: E402


# The scheduled workflow runs the suite on the floors of requirements-floors.txt, which a test holds equal to these
REQUIRES = [
    "transformers>=5.23",
    "accelerate>=1.15",
    "datasets>=5.0",
    "chardet>=7.7",
    "openpyxl>=3.1",
    "scipy>=1.11",
    "filelock>=4.0",
]
EXTRAS = {
    "peft": ["peft>=0.21"],
    "generation-metrics": ["sacrebleu>=2.4", "rouge-score>=0.1.2"],
    "video": ["av>=14.2"],
}

project = Project()
source = package.BUILD / "src"
try:
    # An sdist ships the patched tree, so it builds without git or an index
    if not (project.root / "PKG-INFO").exists():
        package.stage(project)
        if {"editable_wheel", "develop"} & set(sys.argv):
            if not project.vendor.path.exists() or vendor.is_stale(project):
                vendor.apply(project)
            source = project.vendor.path.relative_to(project.root)
    arguments = package.setup_arguments(project, REQUIRES, EXTRAS)
except SeriesError as error:
    sys.exit(f"error: {error}")

setup(package_dir={"": str(source)}, **arguments)
