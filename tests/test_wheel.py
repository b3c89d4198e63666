import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_of_the_packages(tmp_path):
    """The tests run from the source folder, where a missing template would not show."""
    build = [sys.executable, "-m", "hatchling", "build", "--target=wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*.whl")

    needed = {
        str(file.relative_to(package.parent))
        for package in (each.parent for each in ROOT.glob("*/weightline*/__init__.py"))
        for file in package.rglob("[!.]*")
        if file.is_file() and "__pycache__" not in file.parts
    }
    with zipfile.ZipFile(wheel) as archive:
        assert {name for name in archive.namelist() if ".dist-info/" not in name} == needed
    assert {
        "weightline_jobs/templates/demo/recipes/demo.yaml",
        "weightline/stages/reporting/report.css",
    } <= needed
