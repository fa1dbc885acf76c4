"""The logprobs of prompts, as OpenAI's `echo` and vLLM's `prompt_logprobs` give them."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from harness import HELLO, TINY
from test_requests import CHAT, PLAIN, refusal

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")

TOLERANCE = 0.03
LISTS = ["tokens", "token_logprobs", "top_logprobs", "text_offset"]


def complete(server, **request):
    # A prompt's first token has no logprob, which the client's types do not allow.
    server.openai._strict_response_validation = False
    return server.openai.completions.create(model="any", temperature=0, **request)


@pytest.mark.parametrize("model", ["mistral", "qwen35moe"])
def test_a_prompt_has_the_logprobs_of_transformers_alone_and_in_a_batch(serve, model):
    expected = json.loads((TINY / model / "expected.json").read_text())
    start, best = len(expected["prompt_tokens"]), expected["top_logprobs"]
    ids = expected["prompt_tokens"] + expected["tokens"]
    server = serve(model=model)
    found = complete(server, prompt=ids, max_tokens=0, echo=True, logprobs=1, extra_body={"prompt_logprobs": 8})
    choice = found.choices[0]
    logprobs, listed = choice.logprobs.token_logprobs, choice.prompt_logprobs
    assert (found.usage.completion_tokens, choice.finish_reason) == (0, "length")
    assert len(logprobs) == len(listed) == len(ids)
    assert logprobs[0] is listed[0] is choice.logprobs.top_logprobs[0] is None
    assert logprobs[start:] == pytest.approx([top[0][1] for top in best], abs=TOLERANCE)
    for entries, top in zip(listed[start:], best, strict=True):
        found_top = [entries[str(token)]["logprob"] for token, _ in top[:3]]
        assert found_top == pytest.approx([logprob for _, logprob in top[:3]], abs=2 * TOLERANCE)
    for token, entries, logprob in zip(ids[1:], listed[1:], logprobs[1:], strict=True):
        own = entries[str(token)]
        by_rank = sorted(entries.values(), key=lambda entry: entry["rank"])
        assert own["logprob"] == logprob and [entry["rank"] for entry in by_rank] == sorted({*range(1, 9), own["rank"]})
        assert by_rank == sorted(by_rank, key=lambda entry: -entry["logprob"])
    assert max(map(len, choice.logprobs.top_logprobs[1:])) == 2
    assert complete(server, prompt=ids, max_tokens=1).usage.prompt_tokens_details.cached_tokens >= 160

    # These are the fields of lm-evaluation-harness, which drops the last entry even if that is an end token.
    end = server.ok("/tokenize", {"content": "<|im_end|>"})["tokens"][0]
    prompts = [ids[:length] for length in [166, 1, 40, 17, 165]]
    with ThreadPoolExecutor() as pool:
        other = pool.submit(server.ok, PLAIN, {"prompt": ids[:90], "max_tokens": 60, "ignore_eos": True})
        for bias in [{}, {str(end): 100}]:
            batch = complete(server, prompt=prompts, max_tokens=1, logprobs=1, seed=1234, echo=True, logit_bias=bias)
            assert [it.logprobs.token_logprobs[:-1] for it in batch.choices] == [logprobs[: len(it)] for it in prompts]
    assert other.result()["usage"]["completion_tokens"] == 60 and batch.choices[0].finish_reason == "stop"


@pytest.mark.parametrize("max_tokens", [0, 3])
def test_an_echo_has_the_offsets_of_its_text_whole_and_in_a_stream(serve, max_tokens):
    server, text = serve(model="mistral"), "The harbour wakes"
    word = server.ok("/tokenize", {"content": "the"})["tokens"][0]
    request = {"prompt": text, "max_tokens": max_tokens, "echo": True, "logprobs": 0, "logit_bias": {str(word): 100}}
    whole = complete(server, n=2, **request).choices[1]
    tokens, offsets = whole.logprobs.tokens, whole.logprobs.text_offset
    assert whole.text == text + " the" * max_tokens and tokens[0] == "<s>"
    # The tokenizer has added the BOS and the first space.
    pieces = [whole.text[start:end] for start, end in zip(offsets, [*offsets[1:], None], strict=True)]
    assert pieces == ["", tokens[1].removeprefix(" "), *tokens[2:]]
    parts = [chunk.choices[0] for chunk in complete(server, stream=True, **request)]
    assert "".join(part.text for part in parts) == whole.text and len(parts[0].logprobs.tokens) > 3
    for name in LISTS:
        assert [it for part in parts for it in getattr(part.logprobs, name)] == getattr(whole.logprobs, name)


def test_a_chat_has_prompt_logprobs_and_what_cannot_be_given_is_refused(serve):
    server = serve("--ram", "128MiB")
    request = {"model": "any", "messages": HELLO, "max_tokens": 2, "logprobs": True}
    found = server.openai.chat.completions.create(**request, extra_body={"prompt_logprobs": 0})
    prompt = server.ok("/apply-template", {"messages": HELLO})["prompt"]
    plain = server.ok(PLAIN, {"prompt": prompt, "max_tokens": 0, "prompt_logprobs": 0})["choices"][0]
    assert found.prompt_logprobs == plain["prompt_logprobs"] and len(found.choices[0].logprobs.content) == 2
    spelled = "".join(entry["decoded_token"] for entries in found.prompt_logprobs[1:] for entry in entries.values())
    assert "<|im_start|>" + spelled == prompt and (plain["text"], plain["logprobs"]) == ("", None)
    for more in [{"prompt_logprobs": 21}, {"prompt_logprobs": -1}, {"prompt_logprobs": 1, "stream": True}]:
        assert refusal(server, CHAT, request | more).startswith("prompt_logprobs: ")
    before = server.metrics()["outcore_prompt_tokens_total"]
    assert "--ram" in refusal(server, PLAIN, {"prompt": [5] * 500, "n": 128, "echo": True, "logprobs": 20})
    assert server.metrics()["outcore_prompt_tokens_total"] == before
