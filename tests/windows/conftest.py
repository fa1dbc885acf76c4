import os
import subprocess
import sys
from pathlib import Path

import pytest
from wine import LINUX_BINARY, REAL_MODEL, ROOT, WINE, User, compile_c

# For the stand-in for the hub.
sys.path.append(str(ROOT / "tests/hub"))


@pytest.fixture(scope="session")
def display():
    """Wine offers Vulkan only where it has a screen."""
    command = [ROOT / "target/test-tools/viewers/bin/Xvfb", "-displayfd", "1", "-nolisten", "tcp", "-noreset"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        yield f":{server.stdout.readline().strip()}"
        server.terminate()


@pytest.fixture(scope="session", autouse=True)
def running_wine(display):
    """Wine would otherwise start its services for each command. They end soon after this shell."""
    # Those of an earlier command may have started without a screen.
    subprocess.run(["env", f"WINEPREFIX={ROOT}/target/wine", "wineserver", "--wait"], timeout=60, check=True)
    streams = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([*WINE, "cmd"], env=os.environ | {"DISPLAY": display}, **streams) as shell:
        assert shell.stdout.read(1)
        yield
        shell.stdin.write(b"exit\n")
        shell.stdin.close()


@pytest.fixture
def user(tmp_path, display):
    home = tmp_path / "Zoë Иванова 模型"
    home.mkdir()
    return User(home, display)


@pytest.fixture(scope="session")
def real_model():
    pulled = subprocess.check_output(["env", "HF_HUB_OFFLINE=1", LINUX_BINARY, "pull", REAL_MODEL], text=True)
    return Path(pulled.strip())


@pytest.fixture(scope="session")
def launcher(tmp_path_factory):
    return compile_c(ROOT / "tests/windows/launcher.c", tmp_path_factory.mktemp("c") / "launcher.exe", "-municode")
