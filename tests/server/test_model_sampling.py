"""A model's own sampling, under the config file, flags and requests."""

import json
import shutil

import pytest
from harness import TINY, outcore

PROMPT = "The tide comes in when"


@pytest.fixture
def model_with(tmp_path):
    def make(**settings):
        folder = shutil.copytree(TINY / "qwen3", tmp_path / "model")
        (folder / "generation_config.json").write_text(json.dumps(settings))
        return folder

    return make


def run(folder, model, *flags):
    return outcore(folder, "run", model, "--raw", "-p", PROMPT, "-n", 12, "-s", 1, "--device", "cpu", "--json", *flags)


def tokens(folder, model, *flags):
    result = run(folder, model, *flags)
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["tokens"]


def test_run_takes_the_files_settings_under_the_config_file_and_flags(tmp_path, model_with):
    model, plain = model_with(top_k=1), TINY / "qwen3"
    greedy, sampled = tokens(tmp_path, plain, "--temp", 0), tokens(tmp_path, plain)
    assert greedy != sampled
    assert tokens(tmp_path, model) == greedy
    (tmp_path / "wide.toml").write_text("top-k = 40")
    for flags in [["--top-k", 40], ["--config", tmp_path / "wide.toml"], ["--no-model-sampling"]]:
        assert tokens(tmp_path, model, *flags) == sampled, flags


def test_a_server_shows_and_uses_them_under_flags_and_requests(serve, model_with):
    server = serve("--top-p", 0.99, model=model_with(top_k=1, temperature=1.5, top_p=0.5, penalty_last_n=-1))
    shown = server.ok("/props")["default_generation_settings"]["params"]
    assert [shown[key] for key in ["top_k", "temperature", "top_p", "min_p"]] == [1, 1.5, 0.99, 0.05]
    assert shown["repeat_last_n"] == -1

    def text(**fields):
        body = {"prompt": PROMPT, "max_tokens": 12, "seed": 1} | fields
        return server.ok("/v1/completions", body)["choices"][0]["text"]

    assert text() == text(temperature=0) != text(top_k=40)


def test_sampling_that_outcore_lacks_is_refused_with_a_way_out(tmp_path, model_with):
    model = model_with(typical_p=0.9)
    refused = run(tmp_path, model)
    assert refused.returncode == 1
    assert "typical_p" in refused.stderr
    assert tokens(tmp_path, model, "--no-model-sampling") == tokens(tmp_path, TINY / "qwen3")
