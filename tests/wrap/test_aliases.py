"""Vulkan resources that overlap in one allocation, on lavapipe as a small card. Under this cap a chunk is 2 MiB."""

import random

import pytest
from rig import MIB

FLAGS = "--vram 32m --ram 96m"
REFUSAL = "cannot bind an image or a buffer"
MAP_FAILED = -5
each_driver = pytest.mark.parametrize("binds", ["both", "vram"])


class Allocation:
    """The one allocation of guest/aliases.c. Places and sizes are in MiB."""

    def __init__(self, rig, mib, flags=FLAGS, for_uniforms=False):
        self.guest, self.live = rig.guest("aliases", flags), []
        assert not for_uniforms or self.guest.ask("uniforms") == 0
        assert self.guest.ask(f"memory {mib * 1024}") == 0

    def try_bind(self, kind, start, mib):
        index = self.guest.ask(f"bind {kind} {int(start * 1024)} {int(mib * 1024)}")
        if index < 0:
            assert REFUSAL in self.guest.notes()
            return None
        self.live.append(index)
        return index

    def bind(self, kind, start, mib):
        """It finds what was written there before, and the others find what it then writes."""
        index = self.try_bind(kind, start, mib)
        assert index is not None, self.guest.notes()
        self.check()
        self.write(index)
        return index

    def write(self, index):
        assert self.guest.ask(f"write {index}") == 0
        self.check()

    def check(self):
        assert {index: self.guest.ask(f"read {index}") for index in self.live} == dict.fromkeys(self.live, 0)

    def destroy(self, index):
        self.live.remove(index)
        assert self.guest.ask(f"destroy {index}") == 0

    def disturb(self):
        self.guest.order("cap", "4m", status=None)
        self.guest.order("cap", "32m")
        self.guest.order("sleep")
        self.check()


OVERLAPS = {
    "an image over a buffer": [("buffer", 0, 12), ("linear", 1, 6)],
    "a buffer over an image": [("linear", 1, 6), ("buffer", 0, 12)],
    "images that overlap in part": [("linear", 1, 4), ("linear", 3, 6), ("optimal", 0, 12)],
    "an image around one that is inside a chunk": [("linear", 2.5, 1), ("linear", 1, 6)],
    "an image inside one that crosses chunks": [("aliased", 1, 6), ("aliased", 2.5, 1), ("buffer", 3, 1 / 1024)],
    "a buffer that does not start on a page": [("buffer", 0, 12), ("buffer", 1 + 1 / 1024, 6)],
    "the program's own sparse buffer": [("buffer", 0, 12), ("sparse", 1, 6), ("linear", 5, 4)],
    "neighbours of small buffers": [("buffer", 1 / 1024, 1 / 1024), ("buffer", 7 + 1 / 1024, 1 / 1024)]
    + [("buffer", 0, 12), ("linear", 1, 6), ("linear", 7.5, 4)],
}


@pytest.mark.parametrize("driver", ["none", "both", "vram"])
@pytest.mark.parametrize("name", OVERLAPS)
def test_resources_that_overlap_share_their_bytes(rig, name, driver):
    is_wrapped = driver != "none"
    rig.set_card(64, driver if is_wrapped else "both")
    memory = Allocation(rig, 12, FLAGS if is_wrapped else None)
    for resource in OVERLAPS[name]:
        memory.bind(*resource)
    if is_wrapped:
        memory.disturb()
    for index in memory.live:
        memory.write(index)
    memory.guest.end()
    assert (rig.card.used, rig.card.peak <= 32 * MIB, memory.guest.notes()) == (0, True, "")


@each_driver
@pytest.mark.parametrize("kind, stays", [("linear", 0), ("aliased", 12)])
def test_bytes_outlive_the_image_that_wrote_them(rig, binds, kind, stays):
    rig.set_card(64, binds)
    memory = Allocation(rig, 12)
    memory.destroy(memory.bind(kind, 1, 6))
    memory.guest.order("sleep")
    assert rig.card.used == stays * MIB
    memory.bind(kind, 1, 6)


def test_an_image_joins_chunks_of_both_tiers_and_leaves_the_rest_free_to_sleep(rig):
    memory = Allocation(rig, 60, "--vram 32m --ram 40m")
    memory.bind("buffer", 0, 60)
    memory.bind("linear", 29, 6)
    memory.guest.order("sleep")
    assert rig.card.used <= 8 * MIB
    memory.write(0)
    assert rig.card.peak <= 32 * MIB


@each_driver
@pytest.mark.parametrize("kind", ["linear", "aliased", "sparse"])
def test_a_bind_that_cannot_share_is_refused_with_a_note(rig, binds, kind):
    rig.set_card(64, binds)
    memory = Allocation(rig, 12)
    small = memory.bind("buffer", 1 + 1 / 1024, 1 / 1024)
    assert memory.try_bind(kind, 1, 6) is None
    memory.check()
    memory.destroy(small)
    memory.bind(kind, 1, 6)


def test_a_bind_with_no_room_to_join_is_refused_and_changes_nothing(rig):
    memory = Allocation(rig, 32, "--vram 32m --ram 0")
    memory.bind("buffer", 0, 32)
    assert memory.try_bind("linear", 1, 6) is None
    assert "raise --vram" in memory.guest.notes()
    memory.check()


def test_an_image_that_cannot_use_the_ram_behind_a_chunk_brings_the_bytes_to_vram(rig):
    rig.environment["CARD_WITH_CHOOSY_IMAGES"] = "1"
    memory = Allocation(rig, 48)
    memory.bind("buffer", 0, 48)
    memory.bind("linear", 46.5, 1)
    memory.disturb()


def test_in_whole_memory_that_images_cannot_use_only_one_without_aliases_is_bound(rig):
    rig.environment["CARD_WITH_CHOOSY_IMAGES"] = "1"
    rig.set_card(64, "vram")
    memory = Allocation(rig, 48)
    memory.bind("buffer", 0, 8)
    assert [memory.try_bind("linear", 1, 6), memory.try_bind("aliased", 8, 6)] == [None, None]
    memory.bind("optimal", 8, 6)


def test_buffers_that_need_a_type_of_their_own_get_memory_that_stays(rig):
    rig.environment["CARD_WITH_CHOOSY_UNIFORMS"] = "1"
    memory = Allocation(rig, 12, for_uniforms=True)
    memory.bind("buffer", 0, 8)
    memory.bind("buffer", 4, 8)
    memory.disturb()


def test_a_buffer_keeps_its_private_data(rig):
    memory = Allocation(rig, 12)
    assert memory.guest.ask(f"tag {memory.bind('tagged', 0, 6)}") == 77


def test_memory_that_may_move_cannot_be_mapped(rig):
    memory = Allocation(rig, 12)
    assert memory.guest.ask("map") == MAP_FAILED
    assert "not shown as mappable" in memory.guest.notes()


@each_driver
@pytest.mark.parametrize("seed", range(3))
def test_any_bind_shares_or_is_refused(rig, binds, seed):
    rig.set_card(64, binds)
    chance, memory, bound = random.Random(seed), Allocation(rig, 12), 0
    for step in range(24):
        kind = chance.choice(["buffer", "buffer", "small", "linear", "sparse"])
        start, mib = chance.randrange(32) / 4, chance.randrange(1, 16) / 4
        resource = ("buffer", start + 1 / 1024, 1 / 1024) if kind == "small" else (kind, start, mib)
        if (index := memory.try_bind(*resource)) is not None:
            bound += 1
            memory.check()
            memory.write(index)
        if len(memory.live) > 3:
            memory.destroy(chance.choice(memory.live))
        if step % 8 == 7:
            memory.disturb()
    assert bound >= 16
    memory.guest.end()
    assert (rig.card.used, rig.card.peak <= 32 * MIB) == (0, True)
