import json
import shlex
import sys
import tomllib

import pytest
from packaging.requirements import Requirement

from ckptstore.errors import CkptError, require
from ckptstore.installing import own_command
from tests.core.helpers import REPOSITORY

METADATA = """Name: ckptstore
Version: 1.2
Requires-Dist: numpy>=2.0
Requires-Dist: dask[distributed]>=2025.1; extra == 'dask'
Requires-Dist: obstore>=0.12; extra == 'cloud'
Requires-Dist: botocore; extra == 'cloud'
"""


@pytest.fixture
def installed(tmp_path, monkeypatch):
    """The record of an installation, found before the real one."""
    folder = tmp_path / "ckptstore-1.2.dist-info"
    folder.mkdir()
    (folder / "METADATA").write_text(METADATA)
    monkeypatch.syspath_prepend(tmp_path)
    return folder


@pytest.mark.parametrize(
    ("installer", "start"),
    [
        ("pip\n", [sys.executable, "-m", "pip", "install"]),
        ("uv", ["uv", "pip", "install", "--python", sys.executable]),
    ],
)
def test_a_missing_extra_names_a_command_that_needs_no_source(installed, installer, start):
    (installed / "INSTALLER").write_text(installer)
    with pytest.raises(CkptError, match="this needs absent_module") as caught:
        require("absent_module", "cloud")
    assert shlex.split(str(caught.value).split("`")[1]) == [*start, "obstore>=0.12", "botocore"]


@pytest.mark.parametrize(
    ("origin", "source"),
    [
        (None, "ckptstore==1.2"),
        ({"url": "file:///a/c.whl", "archive_info": {}}, "file:///a/c.whl"),
        ({"url": "file:///a", "vcs_info": {"vcs": "git", "commit_id": "f0"}}, "git+file:///a@f0"),
    ],
)
def test_another_python_is_sent_to_the_same_source(installed, origin, source):
    if origin:
        (installed / "direct_url.json").write_text(json.dumps(origin))
    assert own_command("/my env/python") == f"'/my env/python' -m pip install {source}"


def test_tensorflow_is_never_paired_with_a_numpy_that_breaks_its_import():
    project = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]
    extra = map(Requirement, project["optional-dependencies"]["tensorflow"])
    [numpy] = [requirement for requirement in extra if requirement.name == "numpy"]
    assert list(numpy.specifier.filter(["2.4.6", "2.6.0"])) == ["2.4.6"]
