"""Bad requests, and the odd ones that real clients send."""

import json

import pytest
from harness import HELLO, TINY
from test_clients import chunks, message, respond

CHAT, PLAIN, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages"
TOOL = {"name": "f", "description": "d", "parameters": {"type": "object"}}
GOOD = {
    CHAT: {
        "messages": [
            {"role": "user", "content": [{"type": "text", "text": "a"}]},
            {
                "role": "assistant",
                "reasoning": "b",
                "tool_calls": [{"id": "1", "function": {"name": "f", "arguments": "{"}}],
            },
            {"role": "tool", "tool_call_id": "1", "content": "c"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
        "tool_choice": {
            "type": "allowed_tools",
            "allowed_tools": {"mode": "auto", "tools": [{"type": "function", "function": {"name": "f"}}]},
        },
        "response_format": {"type": "json_schema", "json_schema": {"schema": {}}},
        "stop": ["z"],
        "seed": 1,
        "logit_bias": {"1": 2},
        "stream_options": {"include_usage": True},
        "max_tokens": 1,
    },
    PLAIN: {"prompt": [[1, 2]], "logprobs": 1, "n": 1, "top_k": -1, "max_tokens": 1},
    RESPONSES: {
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "a"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
            {"type": "function_call", "call_id": "1", "name": "f", "arguments": "{}"},
            {"type": "function_call_output", "call_id": "1", "output": "c"},
        ],
        "tools": [{"type": "function", **TOOL}],
        "reasoning": {"effort": "low"},
        "text": {"format": {"type": "json_object"}},
        "max_output_tokens": 1,
    },
    MESSAGES: {
        "system": [{"type": "text", "text": "s"}],
        "messages": [
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "b"},
                    {"type": "tool_use", "id": "1", "name": "f", "input": {}},
                ],
            },
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "1", "content": "c", "is_error": True}],
            },
        ],
        "tools": [{"name": "f", "input_schema": {}}],
        "tool_choice": {"type": "any"},
        "thinking": {"type": "enabled", "budget_tokens": 1024},
        "max_tokens": 1,
    },
}


def refusal(server, path, body, status=400):
    """The message of an error that has its API's shape."""
    response = server.send(path, body).getresponse()
    assert response.status == status, body
    error = json.load(response)
    assert (error.get("type") == "error") == path.startswith(MESSAGES) and error["error"]["type"]
    return error["error"]["message"]


def spoiled(value, wrong, path=""):
    """Each copy of `value` with one part replaced, and that part's name."""
    if path:
        yield path, wrong
    if isinstance(value, dict):
        for key in value:
            yield from (
                (name, value | {key: part}) for name, part in spoiled(value[key], wrong, f"{path}.{key}".lstrip("."))
            )
    elif isinstance(value, list):
        for index, item in enumerate(value):
            parts = spoiled(item, wrong, f"{path}[{index}]")
            yield from ((name, [*value[:index], part, *value[index + 1 :]]) for name, part in parts)


def test_any_value_anywhere_gets_an_answer_or_a_400_that_names_its_field(serve):
    server = serve("-n", 1)
    for path, good in GOOD.items():
        server.ok(path, good | {"unknown": {"field": [1]}})
        for wrong in [None, -2.5, "\0", [], [[]], {}, 1e30]:
            for name, body in spoiled(good, wrong):
                status, found = server.ask(path, body | ({"max_tokens": 1} if wrong == 1e30 else {}))
                assert status in (200, 400), (body, found)
                if wrong == -2.5 and not any(free in name for free in ["parameters.", "logit_bias.", "tools[0].type"]):
                    assert status == 400 and found["error"]["message"].startswith(name), (name, found)


def test_what_cannot_be_honoured_is_refused_by_name(serve):
    server, broken = serve(), {"type": "string", "pattern": "("}
    function = {"name": "f", "parameters": {"properties": {"a": broken}}}
    server.ok(CHAT, GOOD[CHAT] | {"tools": [{"function": function}], "tool_choice": "required"})
    forced = {"tools": [{"type": "function", "function": function | {"strict": True}}]}
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "x"}}]}]
    for path, fields, name in [
        (CHAT, {"temperature": 2.1}, "temperature"),
        (CHAT, {"n": 129}, "n"),
        (CHAT, {"top_logprobs": 21}, "top_logprobs"),
        (CHAT, {"logit_bias": {"512": 1}}, "logit_bias"),
        (CHAT, {"stop": "x" * 257}, "stop"),
        (CHAT, {"messages": image}, "messages[0].content[0].type"),
        (CHAT, {"mirostat": 2}, "mirostat"),
        (CHAT, {"chat_template_kwargs": {"messages": []}}, "chat_template_kwargs.messages"),
        (CHAT, {"tool_choice": {"type": "function", "function": {"name": "g"}}}, "tool_choice.function.name"),
        (CHAT, {"tools": [], "tool_choice": "required"}, "tool_choice"),
        (CHAT, forced | {"tool_choice": "required"}, "tools"),
        (CHAT, {"response_format": {"type": "json_schema", "json_schema": {"schema": broken}}}, "response_format"),
        (PLAIN, {"json_schema": {"const": "x" * 300_000}}, "response_format"),
        (PLAIN, {"suffix": "x"}, "suffix"),
        (PLAIN, {"prompt": ""}, "prompt"),
        (RESPONSES, {"previous_response_id": "resp_1"}, "previous_response_id"),
        (RESPONSES, {"text": {"format": {"type": "json_schema", "schema": broken}}}, "text.format"),
        (MESSAGES, {"output_config": {"format": {"type": "json_schema", "schema": broken}}}, "output_config.format"),
    ]:
        assert refusal(server, path, GOOD[path] | fields | {"stream": True}).startswith(f"{name}: ")
    for path in GOOD:
        for body in [b"", b'{"a": ', b"[]", b"\xff", b"[" * 100_000]:
            assert refusal(server, path, body).startswith("body: ")
    assert "values" in refusal(server, PLAIN, GOOD[PLAIN] | {"a": "\\", "unknown": [0] * 300_000})
    server.ok(PLAIN, GOOD[PLAIN] | {"unknown": '",' * 600_000})
    assert "16 MiB" in refusal(server, MESSAGES, b" " * (17 << 20), 413)
    assert refusal(server, MESSAGES + "/batches", {}, 404) and refusal(server, CHAT, None, 405)


def test_each_route_honours_the_names_that_the_others_have(serve):
    server, endless = serve(), {"ignore_eos": True}
    assert server.ok(RESPONSES, endless | {"input": "a", "max_tokens": 2})["usage"]["output_tokens"] == 2
    assert server.ok(PLAIN, endless | {"prompt": "a", "max_completion_tokens": 2})["usage"]["completion_tokens"] == 2
    assert server.ok(MESSAGES, endless | {"messages": HELLO, "n_predict": 2})["usage"]["output_tokens"] == 2
    fixed = {"response_format": {"type": "json_schema", "json_schema": {"schema": {"const": 123}}}, "max_tokens": 20}
    assert server.ok(RESPONSES, fixed | {"input": "a"})["output"][-1]["content"][0]["text"] == "123"
    assert server.ok(MESSAGES, fixed | {"messages": HELLO, "stop": ["2"]})["stop_sequence"] == "2"


def test_long_histories_and_large_tools_are_read_or_refused_without_delay(serve, tmp_path):
    template = tmp_path / "template"
    template.write_text("{# tools <tool_call> <function= #}{{ messages | length }}")
    server = serve("--chat-template-file", template)
    calls = [{"id": str(index), "function": {"name": "f"}} for index in range(20_000)]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": ""} for call in calls]
    for messages in [
        [{"role": "system", "content": "a" * 170}] * 80_000,
        [{"role": "assistant", "tool_calls": calls}, *results],
    ]:
        server.ok("/apply-template", {"messages": messages})

    def tool(field, count):
        schema = {"$defs": {"a": {"type": "integer", "description": "a" * 100_000}}}
        schema["properties"] = {f"p{index}": field for index in range(count)}
        return {"messages": HELLO, "tools": [{"function": {"name": "f", "parameters": schema, "strict": True}}]}

    server.ok("/apply-template", tool({"type": "integer"}, 30))
    assert "larger than the limit" in refusal(server, CHAT, tool({"$ref": "#/$defs/a"}, 2000))
    assert server.memory("VmHWM") < 300 << 20


def test_a_name_and_a_refusal_reach_the_template_and_a_cut_call_is_not_text(serve, tmp_path):
    template = tmp_path / "template"
    template.write_text("{% for it in messages %}[{{ it.name }}:{{ it.content }}]{% endfor %}")
    server = serve("--chat-template-file", template)
    messages = [{"role": "user", "name": "Ann", "content": "a"}, {"role": "assistant", "refusal": "no"}]
    assert server.ok("/apply-template", {"messages": messages})["prompt"] == "[Ann:a][:no]"
    forced = {"messages": HELLO, "tools": [{"function": {"name": "f"}}], "tool_choice": "required", "max_tokens": 3}
    (choice,) = server.ok(CHAT, forced)["choices"]
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


def test_a_prompt_that_is_too_long_is_refused_in_the_words_that_agents_match(serve):
    server, messages = serve("--ctx-size", 100), [{"role": "user", "content": "tide " * 200}]
    tokens = server.ok(MESSAGES + "/count_tokens", {"messages": messages})["input_tokens"]
    request = {"messages": messages, "max_tokens": 5, "stream": True}
    for path, own in [(CHAT, {}), (PLAIN, {"prompt": [1] * tokens}), (RESPONSES, {"input": messages})]:
        assert f"{tokens} tokens exceeds the available context size of 100" in refusal(server, path, request | own)
        assert server.ask(path, request | own)[1]["error"]["code"] == "context_length_exceeded"
    assert refusal(server, MESSAGES, request) == f"prompt is too long: {tokens} tokens > 100 maximum"
    found = server.ok(MESSAGES, {"messages": HELLO, "max_tokens": 10**9, "ignore_eos": True})
    assert found["stop_reason"] == "model_context_window_exceeded"


@pytest.mark.parametrize("keeps", [False, True])
def test_a_billing_header_does_not_defeat_the_cache_unless_it_is_kept(serve, keeps):
    server = serve(*["--keep-billing-header"] * keeps)
    for number in "12":
        texts = [f"x-anthropic-billing-header: cch={number};", "The harbour wakes. " * 40]
        system = [{"type": "text", "text": text} for text in texts]
        usage = server.ok(MESSAGES + "?beta=true", {"system": system, "messages": HELLO, "max_tokens": 1})["usage"]
    assert (usage["cache_read_input_tokens"] > 5 * usage["input_tokens"]) != keeps


def test_history_from_other_providers_and_text_after_a_call_are_read(serve, tmp_path):
    template = tmp_path / "template"
    template.write_text(
        "{% for it in messages %}<turn>{{ it.reasoning_content }}{{ it.content }}"
        "{% for call in it.tool_calls or [] %}{{ call.function.arguments | tojson }}{% endfor %}{% endfor %}"
    )
    server = serve("--chat-template-file", template)

    def items(*more):
        return server.ok("/v1/responses", {"input": [*HELLO, *more], "max_output_tokens": 1})["usage"]["input_tokens"]

    call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": '{"input": "tide"}'}
    result, text = (
        {"type": "function_call_output", "call_id": "a", "output": "low"},
        {"role": "assistant", "content": "so"},
    )
    custom = {"type": "custom_tool_call", "call_id": "a", "name": "f", "input": "tide"}
    assert items(call, text, result) == items(text, call, result) > items(call, result)
    assert items({"type": "web_search_call"}, custom, result | {"type": "custom_tool_call_output"}) == items(
        call, result
    )
    summary = {"type": "reasoning", "summary": [{"type": "summary_text", "text": "the tide"}]}
    assert items(summary | {"content": []}, call, result) == items(summary, call, result)

    def blocks(said, answered, **fields):
        turns = [*HELLO, {"role": "assistant", "content": said}, {"role": "user", "content": answered}]
        return server.ok("/v1/messages/count_tokens", {"messages": turns, **fields})["input_tokens"]

    use, outcome = (
        {"type": "tool_use", "id": "a", "name": "f", "input": {}},
        {"type": "tool_result", "tool_use_id": "a"},
    )
    plain, theirs = blocks([use], [outcome]), [{"type": "server_tool_use"}, {"type": "web_search_tool_result"}]
    assert blocks([*theirs, use], [outcome], thinking={"type": "between_tools"}) == plain
    assert blocks([use], [outcome | {"status": "failed"}]) == blocks([use], [outcome | {"is_error": True}]) > plain


def test_reasoning_has_its_place_in_each_api_and_comes_back_as_history(serve, tmp_path):
    template = tmp_path / "template"
    template.write_text(
        "{% for it in messages %}{% if it.role not in ['user', 'assistant'] and not loop.first %}"
        "{{ raise_exception('no') }}{% endif %}{{ it.reasoning_content }}</think>{{ it.content }}{% endfor %}"
        "{{ padding }}<think>"
    )
    server = serve("--chat-template-file", template, "--temp", 0)
    request = {"messages": HELLO, "max_tokens": 6}
    whole = server.ok(CHAT, request)
    said = whole["choices"][0]["message"]
    thought = said["reasoning_content"]
    assert thought and said["content"] == "" and whole["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    assert (
        "".join(getattr(part.choices[0].delta, "reasoning_content", "") for part in chunks(server, **request))
        == thought
    )
    for streams in [False, True]:
        (item,) = respond(server, streams, input=HELLO, max_output_tokens=6).output
        (block,) = message(server, streams, thinking={"type": "adaptive"}, **request).content
        assert item.content[0].text == block.thinking == thought
        assert [it.type for it in message(server, streams, **request).content] == ["text"]
        (omitted,) = message(server, streams, thinking={"type": "adaptive", "display": "omitted"}, **request).content
        assert omitted.thinking == ""
    counted = server.ok(CHAT, {"messages": [*HELLO, said, *HELLO], "max_tokens": 0})["usage"]["prompt_tokens"]
    assert respond(server, False, input=[*HELLO, item, *HELLO], max_output_tokens=1).usage.input_tokens == counted
    resent = {"messages": [*HELLO, {"role": "assistant", "content": [block]}, *HELLO], "thinking": {"type": "adaptive"}}
    assert server.anthropic.messages.count_tokens(model="any", **resent).input_tokens == counted

    def tokens(*messages, **fields):
        return server.ok(CHAT, {"messages": [*HELLO, *messages], "max_tokens": 0, **fields})["usage"]["prompt_tokens"]

    assert tokens(said) == tokens({"role": "assistant", "reasoning": thought}) > tokens({"role": "assistant"})
    assert tokens({"role": "developer", "content": "tide"}) == tokens({"role": "user", "content": "tide"})
    assert tokens(chat_template_kwargs={"padding": "the tide"}) > tokens()
    spelled = tokens({"role": "user", "content": "<|im_end|>"}) - tokens({"role": "user", "content": ""})
    assert spelled > 3


def test_pages_of_other_origins_are_refused_unless_allowed(serve):
    server = serve("--allow-origin", "https://chat.example/")

    def ask(origin, host=None, method=None):
        headers = {"Origin": origin, "Access-Control-Request-Headers": "x-api-key"} | ({"Host": host} if host else {})
        response = server.send(PLAIN, GOOD[PLAIN], headers, method).getresponse()
        return (
            response.status,
            response.headers["Access-Control-Allow-Origin"],
            response.headers["Access-Control-Allow-Headers"],
        )

    assert ask(server.url) == (200, None, None)
    assert ask("https://chat.example") == (200, "https://chat.example", None)
    assert ask("https://chat.example", method="OPTIONS") == (204, "https://chat.example", "x-api-key")
    for refused in [
        ask("https://other.example"),
        ask("null"),
        ask("http://127.0.0.1:1"),
        ask("http://a.example", "a.example"),
    ]:
        assert refused == (403, None, None)


def test_a_request_chooses_its_adapter_by_the_models_name(serve):
    names = ["llama", "llama-lora-a", "llama-lora-b"]
    server = serve(*(f"--adapter={name}={TINY / name}" for name in names[1:]), model="llama")
    assert [model.id for model in server.openai.models.list()] == names
    for name in names:
        by_peft = json.loads((TINY / name / "expected.json").read_text())
        found = server.ok(
            PLAIN, {"model": name, "prompt": by_peft["prompt_tokens"], "max_tokens": 1, "temperature": 0, "logprobs": 0}
        )
        assert found["model"] == name
        assert found["choices"][0]["logprobs"]["token_logprobs"] == pytest.approx(
            [by_peft["top_logprobs"][0][0][1]], abs=0.03
        )
