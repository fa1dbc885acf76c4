"""The C library, linked both ways."""

import json
import shutil

from wine import BUILT, ROOT, TINY, compile_c

SYSTEM_LIBRARIES = ["-lntdll", "-luserenv", "-lws2_32", "-ldbghelp"]


def test_the_abi_with_the_static_library(user):
    libraries = ["-static", BUILT / "liboutcore_c.a", "-lpthread", *SYSTEM_LIBRARIES]
    program = compile_c(ROOT / "crates/capi/tests/abi.c", user.home / "abi.exe", "-s", *libraries)
    assert "passed" in user.run(TINY, program=program)


def test_the_example_with_the_dll(user, real_model):
    shutil.copy(BUILT / "outcore_c.dll", user.home)
    source = ROOT / "crates/capi/examples/cohort.c"
    program = compile_c(source, user.home / "cohort.exe", BUILT / "liboutcore_c.dll.a")
    lines = user.run(real_model, 1, 1, program=program).splitlines()
    assert json.loads(lines[0].split(": ", 1)[1])["mood"] in ("warm", "wary", "cross")
