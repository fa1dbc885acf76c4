import subprocess

import pytest
from rig import ROOT, TOOLS, Rig


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("built")
    subprocess.run([ROOT / "tests/wrap/build.sh", TOOLS, folder], check=True)
    return folder


@pytest.fixture
def rig(built, tmp_path):
    rig = Rig(built, tmp_path)
    yield rig
    rig.close()
