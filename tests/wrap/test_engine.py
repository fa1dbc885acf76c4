"""outcore's own engine on the imitated card, which has VRAM of its own as lavapipe has not."""

import json

from rig import MIB, ROOT

TINY = ROOT / "target/test-data/tiny/qwen3moe"


def test_the_budget_is_what_is_free_less_the_headroom(rig):
    def ask(command, *flags):
        # With more RAM, it would measure the software driver's link for longer.
        done = rig.outcore(command, TINY, "--json", "--numerics", "portable", "--ram", "500m", *flags)
        return json.loads(done.stdout)

    rig.set_card(1024)
    rig.card.taken = 200 * MIB
    card, steps = ["--device", "vulkan:0", "--gpu-features", "half-conversion"], ["--pp", 16, "--warm", 1, "--tg", 4]
    assert ask("plan", *card)["budget_bytes"]["vram"] == 56 * MIB
    assert ask("plan", *card, "--headroom", "800m")["budget_bytes"]["vram"] == 24 * MIB
    rig.card.peak = 0
    digest = ask("bench", *card, "--headroom", "800m", *steps)["logits_digest"]
    assert digest == ask("bench", "--device", "cpu", *steps)["logits_digest"]
    assert 0 < rig.card.peak <= 24 * MIB and rig.card.used == 0
