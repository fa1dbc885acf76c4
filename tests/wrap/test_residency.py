"""What holds for every API, on a card of 64 MiB."""

import os
import signal
import time
from pathlib import Path

import pytest
from rig import CONSTANT, MIB, OUTCORE, SMALL_NUMBERS, until

APIS = ["vulkan", "cuda", "hip"]
each_api = pytest.mark.parametrize("api", APIS)


@pytest.mark.parametrize("api", [*APIS, "cuda:dlsym", "cuda:lookup", "hip:dlsym"])
def test_a_program_allocates_past_the_card_and_sleeps_and_wakes(rig, api):
    alone = rig.guest(api, None)
    assert [alone.allocate(40), alone.allocate(40)] == [0, -1]
    alone.end()
    rig.card.used = rig.card.peak = 0
    guest = rig.guest(api, "--vram 32m --ram 128m")
    assert [guest.ask("total"), guest.ask("left")] == [160 * MIB] * 2
    assert [guest.allocate(80), guest.allocate(81), guest.ask("left")] == [0, -1, 80 * MIB]
    assert guest.entry() | {"pid": 0} == {
        "pid": 0,
        "state": "awake",
        "vram_bytes": 32 * MIB,
        "ram_bytes": 48 * MIB,
        "stored_bytes": 0,
        "disk_bytes": 0,
        "cap_bytes": 32 * MIB,
        "command": api.partition(":")[0],
    }
    guest.order("sleep")
    assert (guest.entry()["state"], guest.holds(), rig.card.used) == ("asleep", [0, 48, 32], 0)
    assert guest.ask("check") == 0
    assert (guest.entry()["state"], guest.holds()) == ("awake", [32, 48, 0])
    guest.order("sleep")
    guest.order("wake")
    assert (guest.holds(), guest.ask("check")) == ([32, 48, 0], 0)
    guest.end()
    assert (rig.card.peak, rig.card.used, rig.programs(), guest.notes()) == (32 * MIB, 0, [], "")


@pytest.mark.parametrize("api", [*APIS, "cuda:lookup"])
def test_moves_and_sleeps_under_running_work_change_nothing(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 64m")
    assert [guest.allocate(size) for size in [20, 7, 0.25, 3]] == [0, 1, 2, 3]
    guest.send("churn")
    for cap in [8, 32, 0, 16, 32]:
        guest.order("cap", f"{cap}m")
        assert rig.card.used <= cap * MIB
        guest.order("sleep")
        until(lambda: guest.holds()[0] >= cap - 4)  # noqa: B023
    guest.send("check")
    assert [guest.receive(), guest.receive()] == [0, 0]
    guest.end()


@each_api
def test_a_sabotaged_chunk_is_noticed_by_the_guest(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 64m")
    assert [guest.allocate(16), guest.ask("check")] == [0, 0]
    rig.card.sabotage = 1
    guest.order("cap", "8m")
    assert guest.ask("check") > 0


@each_api
def test_vram_follows_other_programs_and_small_allocations_come_first(rig, api):
    guest = rig.guest(api, "--headroom 8m --ram 128m")
    assert [guest.ask("total") / MIB, guest.allocate(64), guest.holds()] == [184, 0, [32, 32, 0]]
    assert guest.allocate(26) == 1
    until(lambda: guest.holds() == [26, 64, 0])
    rig.card.taken = 38 * MIB
    until(lambda: guest.holds() == [0, 90, 0])
    rig.card.taken = 0
    until(lambda: guest.holds() == [26, 64, 0])
    assert guest.ask("free 1") == 0
    until(lambda: guest.holds() == [32, 32, 0])
    assert guest.ask("check") == 0


@each_api
def test_a_wake_lands_in_ram_when_the_vram_is_taken(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 32m --disk 8m")
    assert guest.allocate(32) == 0
    guest.order("sleep")
    rig.card.taken = rig.card.size
    assert [guest.ask("check"), guest.holds()[:2]] == [0, [0, 32]]


@each_api
def test_where_only_vram_binds_whole_allocations_go_to_ram_and_a_wake_waits(rig, api):
    rig.set_card(64, binds="vram")
    guest = rig.guest(api, "--vram 32m --ram 128m")
    # The second would fit, but leave nothing for the third.
    assert [guest.allocate(size) for size in [20, 12, 2, 70]] == [0, 1, 2, 3]
    assert guest.holds() == [22, 82, 0]
    assert "22 MiB of the program's VRAM cannot move" in guest.order("cap", "16m", status=1)
    guest.order("sleep")
    assert rig.card.used == 0
    rig.card.taken = 50 * MIB
    assert "no room for 22 MiB" in guest.order("wake", status=1)
    guest.send("check")
    until(lambda: "waits to wake" in guest.notes())
    assert rig.card.used == 0
    rig.card.taken = 0
    assert guest.receive() == 0
    guest.end()


@each_api
def test_a_driver_that_binds_nothing_places_and_says_what_it_cannot_do(rig, api):
    rig.set_card(64, binds="nothing")
    guest = rig.guest(api, "--vram 32m --ram 128m")
    assert [guest.allocate(20), guest.allocate(70), guest.ask("check"), guest.holds()] == [0, 1, 0, [20, 70, 0]]
    assert "cannot move or sleep" in guest.notes()
    assert "cannot sleep" in guest.order("sleep", status=1)
    guest.end()


@each_api
def test_failed_orders_change_nothing_and_can_be_given_again(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 16m --disk 8m")
    assert [guest.allocate(20), guest.allocate(12)] == [0, 1]
    assert "raise --ram or --disk" in guest.order("sleep", status=1)
    assert "no room" in guest.order("cap", "8m", status=1)
    assert (guest.holds(), guest.entry()["cap_bytes"], guest.ask("check")) == ([32, 0, 0], 32 * MIB, 0)
    assert guest.ask("free 1") == 0
    guest.order("sleep")
    assert "no room" in guest.order("cap", "2m", status=1)
    rig.card.failures = 1
    assert "nothing is lost" in guest.order("wake", status=1)
    assert (guest.entry()["state"], rig.card.used) == ("asleep", 0)
    rig.card.failures = 2
    assert guest.ask("check") == 0


def snapshot_file(guest):
    files = Path(f"/proc/{guest.process.pid}/fd").iterdir()
    return next(file for file in files if "/cache/wrap/" in os.readlink(file))


def written(guest):
    counts = dict(line.split(": ") for line in Path(f"/proc/{guest.process.pid}/io").read_text().splitlines())
    return round(int(counts["wchar"]) / MIB)


@each_api
def test_a_snapshot_spills_to_disk_and_what_is_unchanged_is_written_once(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 0 --disk 40m")
    assert [guest.allocate(24), guest.allocate(8), guest.ask("check")] == [0, 1, 0]
    before = written(guest)
    guest.order("sleep")
    assert (guest.entry()["disk_bytes"], written(guest) - before) == (32 * MIB, 32)
    assert guest.ask("change 1") == 0
    guest.order("sleep")
    assert (guest.entry()["disk_bytes"], written(guest) - before) == (32 * MIB, 40)
    assert snapshot_file(guest).stat().st_blocks * 512 < 33 * MIB
    assert guest.ask("check") == 0


@each_api
def test_a_damaged_snapshot_is_an_error(rig, api):
    guest = rig.guest(api, "--vram 32m --ram 0")
    assert guest.allocate(8) == 0
    guest.order("sleep")
    with open(snapshot_file(guest), "r+b") as file:
        file.write(b"damage")
    assert "damaged" in guest.order("wake", status=1)
    guest.send("check")
    assert guest.process.stdout.readline().startswith("failed")
    assert (guest.process.wait(), rig.card.used) == (1, 0)
    assert "damaged" in guest.notes()


def test_an_idle_program_sleeps_and_only_what_shrinks_is_compressed(rig):
    guest = rig.guest("cuda", "--vram 32m --ram 64m --idle-sleep 1")
    assert [guest.allocate(8), guest.allocate(8, mask=SMALL_NUMBERS), guest.allocate(16, mask=CONSTANT)] == [0, 1, 2]
    guest.send("churn")
    time.sleep(1.5)
    assert guest.entry()["state"] == "awake"
    guest.send("check")
    assert [guest.receive(), guest.receive()] == [0, 0]
    until(lambda: guest.entry()["state"] == "asleep" and 10 < guest.holds()[2] < 12.5)
    assert guest.ask("check") == 0


def test_the_processes_under_one_wrap_share_its_budgets(rig):
    fifo = rig.folder / "second"
    os.mkfifo(fifo)
    both = rig.wrap(
        "--vram 32m --ram 64m", "sh", "-c", f'"$0" <{fifo} & "$1"; wait', rig.built / "hip", rig.built / "cuda"
    )
    with open(fifo, "w") as second:
        assert both.allocate(24) == 0
        print("alloc plain 24576 ffffffff", file=second, flush=True)
        assert [both.receive(), both.allocate(50)] == [0, -1]
        assert sorted(entry["vram_bytes"] / MIB for entry in rig.programs()) == [8, 24]
        both.order("cap", "4m")
        assert rig.card.used <= 4 * MIB
        both.order("sleep")
        assert [entry["state"] for entry in rig.programs()] == ["asleep"] * 2
    both.end()
    assert rig.card.peak == 32 * MIB


def test_a_live_cap_holds_for_later_processes(rig):
    script = rig.wrap("--vram 32m --ram 64m", "sh", "-c", 'sed -u 2q | "$0"; "$0"', rig.built / "cuda")
    script.send("alloc plain 8192 ff")
    assert script.receive() == 0
    script.order("cap", "4m")
    script.send("check")
    assert [script.receive(), script.allocate(8), rig.programs()[0]["vram_bytes"]] == [0, 0, 4 * MIB]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_a_signal_ends_the_program_and_leaves_no_record(rig, number):
    guest = rig.guest("cuda", "--vram 32m")
    assert guest.allocate(8) == 0
    guest.process.send_signal(number)
    assert (guest.process.wait(), rig.programs()) == (-number, [])
    assert list((rig.folder / "state/outcore/wrapped").iterdir()) == []
    assert "no wrapped program" in guest.order("sleep", status=1)


def test_wrap_passes_on_arguments_handlers_and_the_exit_status(rig):
    script = 'trap "exit 7" TERM; printf "%s|" "$@"; echo; while :; do sleep 0.05; done'
    shell = rig.wrap("", "sh", "-c", script, "sh", "--vram", "a b", "--help")
    assert shell.process.stdout.readline() == "--vram|a b|--help|\n"
    shell.process.terminate()
    assert shell.process.wait() == 7
    assert "cannot run" in rig.outcore("wrap", "--", "no-such-program", status=127).stderr
    assert "not a size" in rig.outcore("wrap", "--vram", "lots", "--", "true", status=2).stderr
    assert "--cache-dir" in rig.outcore("wrap", "--cache-dir", rig.folder / "a b", "true", status=1).stderr
    # A closed pipe ends a program, as it does without wrap.
    assert rig.run("bash", "-c", f'"{OUTCORE}" wrap yes | head -n1; echo ${{PIPESTATUS[0]}}').stdout == "y\n141\n"


def test_only_the_owner_reaches_a_program_and_ps_shows_it(rig):
    guest = rig.guest("cuda", "--vram 32m")
    assert guest.allocate(8) == 0
    folder = rig.folder / "state/outcore/wrapped"
    assert [path.stat().st_mode & 0o77 for path in [folder, *folder.iterdir()]] == [0, 0, 0]
    assert [line.split() for line in rig.outcore("ps").stdout.splitlines()] == [
        ["PID", "STATE", "VRAM", "CAP", "RAM", "STORED", "COMMAND"],
        [str(guest.process.pid), "awake", "8", "MiB", "32", "MiB", "0", "B", "0", "B", "cuda"],
    ]
