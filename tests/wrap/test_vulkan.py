"""The layer, with real programs, on lavapipe as a small card. The validator sees all of the layer's calls."""

import os
import re
import subprocess

import pytest
from rig import CONSTANT, MIB, ROOT, TOOLS, until

VIEWERS = TOOLS / "viewers/bin"


def test_only_the_chunks_under_a_buffer_are_backed(rig):
    guest = rig.guest("vulkan", "--vram 32m --ram 96m")
    assert [guest.allocate(16, "spare"), guest.holds(), guest.ask("left")] == [0, [16, 0, 0], 64 * MIB]


@pytest.mark.parametrize("mib", [6, 1 / 1024])
def test_buffers_in_one_memory_share_their_bytes_after_moves(rig, mib):
    guest = rig.guest("vulkan", "--vram 32m --ram 96m")
    assert [guest.allocate(8, mask=CONSTANT), guest.allocate(mib, "alias", CONSTANT)] == [0, 1]
    guest.order("cap", "4m")
    guest.order("sleep")
    assert [guest.ask("check"), guest.ask("change 1")] == [0, 0]
    assert guest.ask("change 0") > 0, "it finds the other's words"


@pytest.mark.parametrize("binds", ["both", "vram"])
def test_images_and_the_programs_own_sparse_buffers_count_and_stay(rig, binds):
    rig.set_card(64, binds)
    guest = rig.guest("vulkan", "--vram 32m --ram 96m")
    assert [guest.allocate(8, "sparse"), guest.allocate(8, "image"), guest.allocate(40)] == [0, 1, 2]
    assert rig.card.used <= 32 * MIB
    guest.order("sleep")
    assert [guest.holds()[0], guest.ask("check")] == [12, 0]
    guest.end()
    assert (rig.card.used, rig.card.peak <= 32 * MIB) == (0, True)


def test_a_small_buffer_pins_its_chunk_only_while_it_lives(rig):
    guest = rig.guest("vulkan", "--vram 32m --ram 96m")
    assert [guest.allocate(8, mask=CONSTANT), guest.allocate(1 / 1024, "inside", CONSTANT)] == [0, 1]
    guest.order("sleep")
    assert [rig.card.used, guest.ask("check"), guest.ask("free 1")] == [2 * MIB, 0, 0]
    guest.order("sleep")
    assert [rig.card.used, guest.ask("check")] == [0, 0]


def test_it_says_what_it_cannot_do_under_a_layer_that_numbers_handles_or_on_shared_memory(rig):
    rig.environment["VK_KHRONOS_VALIDATION_UNIQUE_HANDLES"] = "true"
    guest = rig.guest("vulkan", "--vram 32m --ram 96m")
    assert [guest.allocate(70), guest.ask("check")] == [0, 0]
    assert "cannot move or sleep" in guest.notes()
    rig.environment["VK_INSTANCE_LAYERS"] = "VK_LAYER_KHRONOS_validation"
    guest = rig.guest("vulkan", "--vram 32m")
    assert [guest.allocate(70), guest.ask("check")] == [0, 0]
    assert "no memory of its own" in guest.notes()


def disturb(program, caps):
    """Moves and sleeps until the program ends, and returns how often it has slept."""
    sleeps = 0
    while program.process.poll() is None:
        program.order("cap", f"{caps[sleeps % len(caps)]}m", status=None)
        sleeps += program.rig.outcore("sleep", program.process.pid, status=None).returncode == 0
        until(lambda: (program.entry() or {}).get("state") != "asleep")
    return sleeps


def test_llama_cpp_gives_its_usual_text_on_a_card_that_is_too_small(rig):
    model = rig.folder / "model.gguf"
    rig.outcore("quantize", "HuggingFaceTB/SmolLM2-135M-Instruct", model, "--type", "q4_0")
    simple = os.environ["OUTCORE_TEST_LLAMA_BIN"] + "/llama-simple"
    command = [simple, "-m", model, "-ngl", 99, "-n", 16, "The capital of France is"]
    rig.set_card(1024)
    usual = rig.run(*command).stdout
    assert len(usual.split()) > 12 and rig.card.peak > 70 * MIB
    rig.set_card(48)
    assert "ErrorOutOfDeviceMemory" in rig.run(*command, status=1).stderr

    def wrapped(sabotage):
        rig.card.used = rig.card.peak = 0
        program = rig.wrap("--vram 48m --ram 512m", *command)
        until(lambda: "graph splits" in program.notes(), 200)
        rig.card.sabotage = sabotage
        assert disturb(program, [16, 48]) >= 3 and rig.card.peak <= 48 * MIB
        return program.process.stdout.read()

    assert wrapped(sabotage=0) == usual
    assert wrapped(sabotage=8) != usual


def test_ffmpeg_filters_the_same_frames(rig):
    source = "testsrc2=size=1024x1024:rate=10:duration=1,format=rgba"
    filters = "hwupload,gblur_vulkan=sigma=2,hflip_vulkan,hwdownload,format=rgba"
    command = [
        VIEWERS / "ffmpeg",
        "-v",
        "error",
        "-init_hw_device",
        "vulkan",
        "-f",
        "lavfi",
        "-i",
        source,
        "-vf",
        filters,
    ]
    command += ["-f", "framemd5", "-"]
    # On a card like the one that wrap shows, ffmpeg breaks some rules by itself. Only those are let pass.
    rig.environment["CARD_WITHOUT_MAPPABLE_VRAM"] = "1"
    rig.set_card(1024)
    own_faults = set(re.findall(r"\[ (VUID-\S+) \]", rig.start(*command).process.stdout.read()))
    rig.environment["VK_KHRONOS_VALIDATION_MESSAGE_ID_FILTER"] = ",".join(own_faults)
    usual = rig.run(*command).stdout
    assert len(usual.splitlines()) > 10 and rig.card.peak > 8 * MIB
    rig.set_card(8)
    assert rig.run(*command, status=None).returncode != 0
    rig.card.used = 0
    program = rig.wrap("--vram 8m --ram 512m", *command)
    until(program.entry)
    assert disturb(program, [8]) >= 1
    assert program.process.stdout.read() == usual, program.notes()


def test_vkcube_keeps_presenting_through_sleeps(rig):
    screen = rig.start(VIEWERS / "Xvfb", "-displayfd", 1, "-nolisten", "tcp", "-screen", 0, "320x240x24")
    rig.environment["DISPLAY"] = f":{screen.receive()}"
    cube = rig.wrap("--vram 32m", VIEWERS / "vkcube", "--wsi", "xcb", "--width", 200, "--height", 200, "--c", 200)
    until(lambda: rig.card.used > 0)
    assert disturb(cube, [32]) >= 2
    assert (cube.process.wait(), rig.card.used) == (0, 0), cube.notes()
    screen.process.terminate()
    screen.process.wait()


def test_it_runs_as_cargo_installs_it(rig):
    install = ["cargo", "install", "--quiet", "--locked", "--path", "crates/cli", "--target-dir", "target"]
    subprocess.run([*install, "--root", rig.folder / "installed"], cwd=ROOT, check=True)
    guest = rig.start(rig.folder / "installed/bin/outcore", "wrap", "--vram", "32m", rig.built / "vulkan")
    assert [guest.allocate(70), guest.ask("check")] == [0, 0]
    with open(f"/proc/{guest.process.pid}/maps") as maps:
        libraries = {line.split()[-1] for line in maps if "outcore_hooks" in line}
    assert [path.startswith(str(rig.folder / "cache")) for path in libraries] == [True]
