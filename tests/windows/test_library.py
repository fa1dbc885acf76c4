"""The C library, linked both ways."""

import pytest
from wine import BUILT, ROOT, TINY, compile_c

LIBRARIES = {
    "static": [BUILT / "liboutcore_c.a", "-lntdll", "-luserenv", "-lws2_32", "-ldbghelp"],
    "dll": [BUILT / "liboutcore_c.dll.a"],
}


@pytest.mark.parametrize("kind", LIBRARIES)
def test_the_abi(user, kind):
    flags = ["-s", *LIBRARIES[kind], "-static", "-lpthread"]
    program = compile_c(ROOT / "crates/capi/tests/abi.c", user.home / "abi.exe", *flags)
    assert "passed" in user.run(TINY, program=program, WINEPATH=BUILT if kind == "dll" else None)
