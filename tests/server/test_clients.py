"""A real model through OpenAI's and Anthropic's own clients."""

import json
from typing import Literal

import anthropic
import openai
import pydantic
import pytest
from harness import CASES, HELLO, Endpoint

CODE, PROSE, FRENCH = CASES["code"], CASES["prose"], CASES["non_english"]
SYSTEM, QUESTION = (message["content"] for message in CODE["messages"])
# Its first five tokens.
START = "Here's a Python function"
TOLERANCE = 0.15


class Tide(pydantic.BaseModel, extra="forbid"):
    port: Literal["Brest", "Cork"]
    high: bool


TIDE = {"name": "tide", "description": "Tells the tide", "parameters": Tide.model_json_schema()}
CLOCK = {"name": "clock", "parameters": {"type": "object", "properties": {}}}
CHAT_TOOLS = [{"type": "function", "function": function} for function in (CLOCK, TIDE)]
ASK_TIDE = [{"role": "user", "content": "When is high tide in Cork?"}]


def chat(server, streams, **request):
    if not streams:
        return server.openai.chat.completions.parse(model="any", **request)
    with server.openai.chat.completions.stream(
        model="any", stream_options={"include_usage": True}, **request
    ) as stream:
        return stream.get_final_completion()


def respond(server, streams, **request):
    if not streams:
        return server.openai.responses.create(model="any", **request)
    with server.openai.responses.stream(model="any", **request) as stream:
        events = list(stream)
    numbers = [event.sequence_number for event in events]
    assert numbers == list(range(len(events)))
    deltas = "".join(event.delta for event in events if event.type.endswith(".delta"))
    items = events[-1].response.output
    assert deltas == "".join(item.arguments if item.type == "function_call" else item.content[0].text for item in items)
    return events[-1].response


def message(server, streams, **request):
    if not streams:
        return server.anthropic.messages.create(model="any", **request)
    with server.anthropic.messages.stream(model="any", **request) as stream:
        return stream.get_final_message()


def chunks(server, **request):
    return list(server.openai.chat.completions.create(model="any", stream=True, **request))


both_ways = pytest.mark.parametrize("streams", [False, True])


def test_chat_has_the_text_and_logprobs_of_transformers_and_counts_what_was_cached(real):
    request = {"messages": CODE["messages"], "max_completion_tokens": 5, "logprobs": True, "top_logprobs": 2}
    whole = real.openai.chat.completions.create(model="any", **request)
    choice = whole.choices[0]
    assert (choice.message.content, choice.finish_reason) == (START, "length")
    assert b"".join(bytes(token.bytes) for token in choice.logprobs.content) == START.encode()
    for token, best in zip(choice.logprobs.content, CODE["top5"], strict=False):
        assert token.logprob == pytest.approx(best[0][1], abs=TOLERANCE)
        assert [top.token for top in token.top_logprobs][:1] == [token.token] and len(token.top_logprobs) == 2
    *parts, last = chunks(real, stream_options={"include_usage": True}, **request)
    assert "".join(part.choices[0].delta.content or "" for part in parts) == START
    logprobs = [token for part in parts if part.choices[0].logprobs for token in part.choices[0].logprobs.content]
    assert logprobs == choice.logprobs.content and all("usage" in part.model_fields_set for part in parts)
    found = respond(real, True, input=CODE["messages"], max_output_tokens=5, top_logprobs=2)
    assert [it.logprob for it in found.output[0].content[0].logprobs] == [it.logprob for it in logprobs]
    assert (last.usage.prompt_tokens, last.usage.completion_tokens) == (len(CODE["prompt_ids"]), 5)
    assert last.usage.prompt_tokens_details.cached_tokens == 32


def test_characters_and_stop_strings_that_span_tokens_stream_as_they_read_whole(real):
    for case, stop, text in [(FRENCH, [], FRENCH["text"]), (CODE, ["zz", "a Python f"], "Here's ")]:
        request = {"messages": case["messages"], "max_tokens": 24, "stop": stop}
        choice = real.openai.chat.completions.create(model="any", **request).choices[0]
        assert (choice.message.content, choice.finish_reason) == (text, "stop" if stop else "length")
        assert "".join(part.choices[0].delta.content or "" for part in chunks(real, **request)) == text


def test_choices_differ_and_a_seed_repeats_them(real):
    def texts(seed, streams):
        request = {"messages": HELLO, "max_tokens": 4, "n": 2, "temperature": 2, "top_p": 1, "seed": seed}
        request["extra_body"] = {"min_p": 0}
        if not streams:
            return [it.message.content for it in real.openai.chat.completions.create(model="any", **request).choices]
        parts = [part.choices[0] for part in chunks(real, **request)]
        return ["".join(part.delta.content or "" for part in parts if part.index == index) for index in range(2)]

    first = texts(7, False)
    assert first == texts(7, True) != texts(8, False) and first[0] != first[1]


@both_ways
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_completions_continue_texts_and_ids(real, streams):
    def complete(**request):
        found = real.openai.completions.create(model="any", max_tokens=3, stream=streams, **request)
        parts = [choice for part in (found if streams else [found]) for choice in part.choices]
        return parts, ["".join(it.text for it in parts if it.index == index) for index in {it.index for it in parts}]

    # A chunk that is not the last has no finish_reason, which the client's type does not allow.
    real.openai._strict_response_validation = not streams
    parts, texts = complete(prompt=PROSE["prompt"], logprobs=1)
    assert texts == [" the smell of"] and parts[-1].finish_reason == "length"
    expected = [best[0][1] for best in PROSE["top5"][:3]]
    assert [it for part in parts for it in part.logprobs.token_logprobs] == pytest.approx(expected, abs=TOLERANCE)
    assert [it for part in parts for it in part.logprobs.text_offset] == [0, 4, 10]
    _, texts = complete(prompt=[PROSE["prompt_ids"], CODE["prompt_ids"]], echo=True)
    assert texts == [PROSE["prompt"] + " the smell of", CODE["rendered"] + "Here's a"]
    second = PROSE["top5"][0][1][0]
    assert complete(prompt=PROSE["prompt"], logit_bias={str(second): 100})[1] == [" a a a"]
    real.openai._strict_response_validation = True


@both_ways
def test_responses_and_messages_give_the_same_text(real, streams):
    found = respond(real, streams, instructions=SYSTEM, input=QUESTION, max_output_tokens=5)
    assert (found.output_text, found.status, found.incomplete_details.reason) == (
        START,
        "incomplete",
        "max_output_tokens",
    )
    assert (found.usage.input_tokens, found.usage.output_tokens) == (len(CODE["prompt_ids"]), 5)

    request = {"system": SYSTEM, "messages": CODE["messages"][1:]}
    found = message(real, streams, max_tokens=9, stop_sequences=[" that"], **request)
    assert (found.content[0].text, found.stop_reason, found.stop_sequence) == (START, "stop_sequence", " that")
    counted = real.anthropic.messages.count_tokens(model="any", **request).input_tokens
    assert found.usage.input_tokens + found.usage.cache_read_input_tokens == counted == len(CODE["prompt_ids"])
    started = [*request["messages"], {"role": "assistant", "content": "Here's a"}]
    found = message(real, streams, system=SYSTEM, messages=started, max_tokens=2)
    assert (found.content[0].text, found.stop_reason) == (" Python function", "max_tokens")


@both_ways
def test_each_api_holds_an_answer_to_its_schema(real, streams):
    assert isinstance(chat(real, streams, messages=ASK_TIDE, response_format=Tide).choices[0].message.parsed, Tide)
    format = {"type": "json_schema", "schema": TIDE["parameters"]}
    found = respond(real, streams, input=ASK_TIDE, text={"format": format | {"name": "tide"}})
    assert found.status == "completed" and Tide.model_validate_json(found.output_text)
    found = message(real, streams, messages=ASK_TIDE, max_tokens=99, output_config={"format": format})
    assert found.stop_reason == "end_turn" and Tide.model_validate_json(found.content[0].text)


def test_a_forced_call_streams_its_name_once_and_its_arguments_as_a_string(real):
    choice = {"type": "function", "function": {"name": "tide"}}
    parts = [part.choices[0] for part in chunks(real, messages=ASK_TIDE, tools=CHAT_TOOLS, tool_choice=choice)]
    first, *rest = [call for part in parts for call in part.delta.tool_calls or []]
    assert first.id and first.function.name == "tide" and len(rest) > 1
    assert all((call.index, call.id, call.function.name) == (0, None, None) for call in rest)
    Tide.model_validate_json("".join(call.function.arguments for call in [first, *rest]))
    assert [part.finish_reason for part in parts if part.finish_reason] == ["tool_calls"]


@both_ways
def test_a_tool_round_trip_is_the_same_in_each_api(real, streams):
    def create(**request):
        request = {"model": "any", "tools": CHAT_TOOLS, **request}
        if not streams:
            return real.openai.chat.completions.create(**request)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for part in real.openai.chat.completions.create(stream=True, stream_options={"include_usage": True}, **request):
            state.handle_chunk(part)
        return state.current_completion_snapshot

    said = create(messages=ASK_TIDE, tool_choice={"type": "function", "function": {"name": "tide"}}).choices[0].message
    (call,) = said.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": "at 5:30"}
    last = create(messages=[*ASK_TIDE, said.model_dump(), result], tool_choice="none", max_tokens=4)
    expected = (last.choices[0].message.content, last.usage.prompt_tokens)
    without = create(messages=[*ASK_TIDE, said.model_dump(), result | {"content": ""}], max_tokens=0)
    assert expected[0] and expected[1] > without.usage.prompt_tokens

    request = {"tools": [{"type": "function", **function} for function in (CLOCK, TIDE)] + [{"type": "web_search"}]}
    found = respond(real, streams, input=ASK_TIDE, tool_choice={"type": "function", "name": "tide"}, **request)
    (item,) = found.output
    assert (item.name, item.arguments) == ("tide", call.function.arguments) and "web_search" in real.log.read_text()
    history = [
        *ASK_TIDE,
        item.model_dump(),
        {"type": "function_call_output", "call_id": item.call_id, "output": "at 5:30"},
    ]
    found = respond(real, streams, input=history, tool_choice="none", max_output_tokens=4, **request)
    assert (found.output_text, found.usage.input_tokens) == expected

    renamed = [{key.replace("parameters", "input_schema"): it[key] for key in it} for it in (CLOCK, TIDE)]
    found = message(
        real, streams, messages=ASK_TIDE, tools=renamed, tool_choice={"type": "tool", "name": "tide"}, max_tokens=99
    )
    (block,) = found.content
    assert (found.stop_reason, block.name, block.input) == ("tool_use", "tide", json.loads(call.function.arguments))
    result = {"role": "user", "content": [{"type": "tool_result", "tool_use_id": block.id, "content": "at 5:30"}]}
    history = [*ASK_TIDE, {"role": "assistant", "content": found.content}, result]
    found = message(real, streams, messages=history, tools=renamed, tool_choice={"type": "none"}, max_tokens=4)
    assert (found.content[0].text, found.usage.input_tokens + found.usage.cache_read_input_tokens) == expected


@both_ways
def test_a_call_in_a_namespace_comes_back_with_it(real, streams):
    tools = [{"type": "namespace", "name": "port", "description": "d", "tools": [{"type": "function", **TIDE}]}]
    request = {"tools": tools, "parallel_tool_calls": False}
    (item,) = respond(real, streams, input=ASK_TIDE, tool_choice="required", **request).output
    assert (item.namespace, item.name) == ("port", "tide") and Tide.model_validate_json(item.arguments)

    def tokens(call):
        return real.ok("/v1/responses", {"input": [*ASK_TIDE, call], "max_output_tokens": 0})["usage"]["input_tokens"]

    assert tokens(item.model_dump()) == tokens(item.model_dump() | {"name": "port.tide", "namespace": None})


def test_models_and_the_tokenizer_are_described(real):
    (model,) = real.openai.models.list()
    assert (model.id, model.context_length) == ("HuggingFaceTB/SmolLM2-135M-Instruct", 1024)
    assert real.openai.models.retrieve(model.id) == model
    assert [it.max_input_tokens for it in real.anthropic.models.list()] == [1024]
    assert real.ok("/props")["default_generation_settings"]["n_ctx"] == 1024
    assert real.ok("/tokenize", {"content": FRENCH["rendered"]})["tokens"] == FRENCH["prompt_ids"]
    assert real.ok("/apply-template", {"messages": FRENCH["messages"]})["prompt"] == FRENCH["rendered"]
    assert real.ok("/detokenize", {"tokens": FRENCH["prompt_ids"]})["content"] == FRENCH["rendered"]


def test_a_key_is_needed_for_all_but_health_and_the_page(real):
    by_openai, by_anthropic = Endpoint(real.url, "sesam").clients()
    with pytest.raises(openai.AuthenticationError):
        by_openai.models.list()
    with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
        by_anthropic.messages.create(model="any", messages=HELLO, max_tokens=1)
    statuses = {
        path: Endpoint(real.url).send(path).getresponse().status
        for path in ["/", "/health", "/metrics", "/props", "/stats"]
    }
    assert statuses == {"/": 200, "/health": 200, "/metrics": 401, "/props": 401, "/stats": 401}


def test_metrics_count_a_request_and_the_log_has_no_text(real):
    before = real.metrics()
    real.openai.chat.completions.create(model="any", messages=CODE["messages"], max_tokens=2)
    after = real.metrics()
    grown = ["generated_tokens_total", "prompt_tokens_total", "first_token_seconds_count", "token_seconds_count"]
    assert [after[f"outcore_{name}"] - before[f"outcore_{name}"] for name in grown] == [
        2,
        len(CODE["prompt_ids"]),
        1,
        1,
    ]
    # The model has 135 million weights of two bytes.
    assert (
        250e6
        < after["outcore_account_bytes:ram:weights"]
        < after["outcore_bytes:ram"]
        < after["outcore_budget_bytes:ram"]
    )
    assert (after["outcore_bytes:vram"], after["outcore_running"], after["outcore_waiting"]) == (0, 0, 0)
    assert not any(word in real.log.read_text() for word in ["Python", "Here's", "sesame"])
