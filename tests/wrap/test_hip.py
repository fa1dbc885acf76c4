"""Where the releases of HIP depart from their header. The runtime is a mock that behaves as each one's source does."""

import pytest
from rig import HIP_VERSIONS, MIB, Quirk, until

FLAGS = "--vram 32m --ram 96m"
NEVER_FREE = ["6.4.0", "7.2"]
each_version = pytest.mark.parametrize("version", HIP_VERSIONS)
each_version_that_frees = pytest.mark.parametrize("version", [it for it in HIP_VERSIONS if it not in NEVER_FREE])


def start(rig, version, flags=FLAGS):
    rig.set_hip(version)
    return rig.guest("hip", flags)


@each_version
def test_the_guest_is_a_valid_program_without_wrap(rig, version):
    guest = start(rig, version, None)
    assert [guest.allocate(22), guest.allocate(10, "uneven"), guest.allocate(4, "flag1")] == [0, 1, 2]
    assert [guest.ask("copy 0"), guest.ask("rows 0"), guest.ask("check"), guest.ask("reset")] == [0] * 4
    assert rig.card.used == 0


@pytest.mark.parametrize("version", ["7.0", "7.1", "7.2"])
def test_an_allocation_that_is_no_whole_number_of_chunks_succeeds(rig, version):
    guest = start(rig, version, "--vram 64m --ram 0")
    assert [guest.allocate(22), guest.allocate(10, "async"), guest.ask("check")] == [0, 1, 0]


@pytest.mark.parametrize("version", ["7.0", "7.1"])
def test_a_mapping_that_could_not_be_opened_again_stays_through_a_sleep(rig, version):
    guest = start(rig, version)
    assert [guest.allocate(10, "uneven"), guest.allocate(8)] == [0, 1]
    guest.order("sleep")
    assert [rig.card.used, guest.ask("check")] == [10 * MIB, 0]
    assert "maps itself stays in VRAM" in guest.notes()


@each_version
@pytest.mark.parametrize("shape", ["copy", "rows"])
def test_a_copy_may_cover_a_whole_allocation(rig, version, shape):
    guest = start(rig, version)
    assert [guest.allocate(24), guest.allocate(40)] == [0, 1]
    assert [guest.ask(f"{shape} 0"), guest.ask(f"{shape} 1"), guest.ask("check")] == [0, 0, 0]


@each_version_that_frees
def test_a_program_overflows_to_ram_and_sleeps(rig, version):
    guest = start(rig, version)
    assert [guest.allocate(24), guest.allocate(70), guest.ask("check"), guest.holds()] == [0, 1, 0, [24, 70, 0]]
    assert rig.card.used == 24 * MIB
    guest.order("sleep")
    assert [rig.card.used, guest.ask("rows 0"), guest.ask("check"), rig.card.peak] == [0, 0, 0, 24 * MIB]


def test_whole_allocations_move_where_ram_can_be_mapped(rig):
    guest = start(rig, "next")
    assert [guest.allocate(20), guest.allocate(8)] == [0, 1]
    guest.order("cap", "16m")
    assert [guest.holds(), guest.ask("rows 0"), guest.ask("check")] == [[8, 20, 0], 0, 0]
    guest.order("cap", "32m")
    until(lambda: guest.holds() == [28, 0, 0])
    assert guest.ask("check") == 0 and "as a whole" in guest.notes()


@pytest.mark.parametrize("version", NEVER_FREE)
def test_where_unmapped_vram_is_not_freed_no_order_claims_to_free_it(rig, version):
    guest = start(rig, version)
    assert [guest.allocate(24), guest.allocate(40), guest.holds()] == [0, 1, [24, 40, 0]]
    assert "cannot sleep" in guest.order("sleep", status=1)
    assert "cannot move" in guest.order("cap", "8m", status=1)
    assert "does not free the VRAM" in guest.notes()
    # 6.4.0 keeps the memory of the two trials.
    assert [guest.ask("check"), guest.ask("free 0"), rig.card.used] == [0, 0, 12 * MIB if version == "6.4.0" else 0]


@pytest.mark.parametrize("version, unmapped, unreserved", [("7.1", 0, 0), ("7.2", 20, 0), ("6.4.0", 20, 20)])
def test_a_programs_own_blocks_count_for_as_long_as_the_runtime_keeps_them(rig, version, unmapped, unreserved):
    guest = start(rig, version)
    assert guest.allocate(20, "mapped") == 0
    of_trials = rig.card.used / MIB - 20
    for step, kept in [("unmap", unmapped), ("unreserve", unreserved)]:
        assert [guest.ask(f"{step} 0"), guest.holds()[0], rig.card.used / MIB - of_trials] == [0, kept, kept]


def test_a_card_that_is_too_full_for_the_trial_only_places(rig):
    rig.card.taken = rig.card.size
    guest = start(rig, "next")
    assert [guest.allocate(24), guest.ask("check"), guest.holds(), rig.card.used] == [0, 0, [0, 24, 0], 0]
    assert "a trial of this runtime's virtual memory functions failed" in guest.notes()


@each_version
def test_a_program_goes_on_after_a_reset(rig, version):
    guest = start(rig, version)
    assert guest.allocate(0.25) == 0
    leaked = rig.card.used - 2 * MIB
    kinds = ["plain", "async", "async", "mapped", "flag1"]
    assert [guest.allocate(4, kind) for kind in kinds] + [guest.allocate(40)] == [1, 2, 3, 4, 5, 6]
    assert [guest.ask("free 3"), guest.ask("reset"), guest.holds(), rig.card.used] == [0, 0, [0, 0, 0], leaked]
    assert [guest.ask("restart"), guest.allocate(24, "async"), guest.ask("check")] == [0, 7, 0]
    assert [guest.ask("pooled"), guest.holds()] == [24 * MIB, [24, 0, 0]]
    guest.end()


@pytest.mark.parametrize("kind", ["flag1", "flag3", "flag4", "uncached"])
def test_fine_grained_uncached_and_contiguous_memory_counts_against_the_cap(rig, kind):
    guest = start(rig, "7.1")
    assert [guest.allocate(8), guest.allocate(20, kind), guest.allocate(8, kind)] == [0, 1, -1]
    assert [guest.holds(), guest.order("sleep"), rig.card.used] == [[28, 0, 0], "", 20 * MIB]
    assert "neither moves nor sleeps" in guest.notes()
    assert [guest.ask("ipc 1"), guest.ask("check"), guest.ask("free 1"), guest.holds()] == [0, 0, 0, [8, 0, 0]]
    assert rig.card.peak <= 32 * MIB


@pytest.mark.parametrize("version", ["7.1", "next"])
def test_chunks_wake_on_their_own_card(rig, version):
    guest = start(rig, version)
    assert [guest.ask("second"), guest.allocate(8), rig.card.on_second] == [0, 0, 8 * MIB]
    guest.order("sleep")
    guest.order("wake")
    assert [rig.card.used, rig.card.on_second, guest.ask("check")] == [8 * MIB, 8 * MIB, 0]


@pytest.mark.parametrize("quirks, upper_half", [(Quirk.NARROW_SIZES, 7), (0, 0)])
def test_a_ranges_size_is_as_wide_as_the_runtimes_own(rig, quirks, upper_half):
    rig.card.quirks = quirks
    for flags in [None, FLAGS]:
        guest = rig.guest("hip", flags)
        assert [guest.allocate(5), guest.ask("range 0")] == [0, upper_half << 32 | 5 * MIB]
