"""Custom tools, which take free text, and hosted ones, which only their providers can run."""

import json

import pytest
import scripted
from harness import HELLO, Server
from test_clients import both_ways
from test_requests import CHAT, MESSAGES, RESPONSES, refusal

PATCH = '*** Begin Patch\n-é "a"\n+\\b\n*** End Patch'
GRAMMAR = {"syntax": "lark", "definition": 'start: "*** Begin Patch" /.+/s'}
CUSTOM = {"name": "apply_patch", "description": "Edits files."}
TEMPLATE = (
    "{# <tool_call> #}{% for it in tools or [] %}{{ it.function | tojson }}\n{% endfor %}{% for it in messages %}"
    "{{ it.content }}{% for call in it.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}{% endfor %}\n."
)
CALL = json.dumps({"name": "apply_patch", "arguments": {"input": PATCH}}, ensure_ascii=False)
RESULT, DONE = "It was applied", "The file is as it should be."


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("scripted")
    model = scripted.make_model(folder / "model", TEMPLATE, {None: f"<tool_call>\n{CALL}\n</tool_call>", RESULT: DONE})
    server = Server(folder, model, *scripted.FLAGS, "--ctx-size", 2048)
    yield server
    server.close()


def offered(server, *tools, messages=HELLO):
    """The functions that the model is told of."""
    prompt = server.ok("/apply-template", {"messages": messages, "tools": tools})["prompt"]
    return [json.loads(line) for line in prompt.splitlines() if line.startswith("{")]


def test_a_custom_tool_is_offered_as_a_function_of_one_string_with_its_grammar(server):
    flat = {"type": "custom", **CUSTOM, "format": {"type": "grammar", **GRAMMAR}}
    nested = {"type": "custom", "custom": CUSTOM | {"format": {"type": "grammar", "grammar": GRAMMAR}}}
    (function,) = offered(server, flat)
    assert [function] == offered(server, nested)
    assert function["description"].startswith("Edits files.") and GRAMMAR["definition"] in function["description"]
    assert [(key, it["type"]) for key, it in function["parameters"]["properties"].items()] == [("input", "string")]
    (function,) = offered(server, {"type": "namespace", "name": "files", "description": "On disk.", "tools": [flat]})
    assert function["name"] == "files.apply_patch" and function["description"].startswith("On disk.\n\nEdits files.")
    clash = {"messages": HELLO, "tools": [nested, {"function": CUSTOM}]}
    assert refusal(server, CHAT, clash).startswith("tools[1].function.name: ")


def test_a_message_can_add_a_tool_and_take_one_away(server):
    def change(kind, **tool):
        return {"role": "system", "content": [{"type": kind, "tool": tool}]}

    added = change("tool_addition", type="tool_definition", definition={"name": "apply_patch"})
    request = {"messages": [*HELLO, added], "max_tokens": 99}
    assert server.ok(MESSAGES, request)["content"][0]["input"] == {"input": PATCH}
    request["messages"].append(change("tool_removal", type="tool_reference", name="apply_patch"))
    assert "no function to call" in refusal(server, MESSAGES, request | {"tool_choice": {"type": "any"}})


@both_ways
@pytest.mark.parametrize("namespace", [None, "functions"])
def test_responses_return_a_custom_call_and_read_it_back(server, streams, namespace):
    tool = {"type": "custom", **CUSTOM}
    group = {"type": "namespace", "name": namespace, "description": "", "tools": [tool]}
    # Codex sends its tools in either place.
    opening = [{"type": "additional_tools", "role": "developer", "tools": [group]}, *HELLO] if namespace else HELLO
    request = {"model": "any", "tools": [] if namespace else [tool]}
    if streams:
        with server.openai.responses.stream(input=opening, **request) as stream:
            events = list(stream)
        added, delta, done, finished, completed = events[2:]
        (call,) = completed.response.output
        assert (delta.type, done.type) == tuple(f"response.custom_tool_call_input.{it}" for it in ["delta", "done"])
        assert (added.item.input, delta.delta, done.input, finished.item) == ("", PATCH, PATCH, call)
        assert added.item.id == delta.item_id == call.id
    else:
        (call,) = server.openai.responses.create(input=opening, **request).output
    assert (call.type, call.name, call.namespace, call.input) == ("custom_tool_call", "apply_patch", namespace, PATCH)

    def after(call, kind):
        result = {"type": f"{kind}_output", "call_id": call["call_id"], "output": RESULT}
        found = server.openai.responses.create(input=[*opening, call | {"type": kind}, result], **request)
        return found.output_text, found.usage.input_tokens

    for text in [PATCH, '{"a": 1}']:
        as_function = {"call_id": "a", "name": "apply_patch", "arguments": json.dumps({"input": text})}
        answer = after(call.model_dump() | {"input": text}, "custom_tool_call")
        assert answer == after(as_function, "function_call") and answer[0] == DONE


def test_chat_completions_return_a_custom_call_and_read_it_back(server):
    request = {"model": "any", "messages": HELLO, "tools": [{"type": "custom", "custom": CUSTOM}]}
    (choice,) = server.openai.chat.completions.create(**request).choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.type, call.custom.input) == ("tool_calls", "custom", PATCH)
    # The client's type for a chunk has no custom calls.
    lines = server.send(CHAT, request | {"stream": True}).getresponse().read().decode().splitlines()
    deltas = [json.loads(line[6:])["choices"][0]["delta"] for line in lines if line.startswith("data: {")]
    first, *rest = [part for delta in deltas for part in delta.get("tool_calls", [])]
    assert (first["type"], first["custom"]["name"]) == ("custom", "apply_patch")
    assert "".join(part["custom"]["input"] for part in [first, *rest]) == PATCH
    history = [*HELLO, choice.message.model_dump(), {"role": "tool", "tool_call_id": call.id, "content": RESULT}]
    assert CALL in server.ok("/apply-template", request | {"messages": history})["prompt"]
    assert "does not know" not in server.log.read_text()


def test_a_custom_tool_can_be_forced(serve):
    server = serve("--ctx-size", 2048)
    request = {"input": "a", "tools": [{"type": "function", "name": "f"}, {"type": "custom", **CUSTOM}]}
    request |= {"tool_choice": {"type": "custom", "name": "apply_patch"}, "max_output_tokens": 90}
    (call,) = server.ok(RESPONSES, request)["output"]
    assert (call["type"], call["name"]) == ("custom_tool_call", "apply_patch") and not call["input"].startswith('{"inp')


def test_a_custom_call_comes_back_from_dsml_after_reasoning_that_the_request_switches(tmp_path):
    template = "{# ｜DSML｜ #}{{ messages[0].content }}{{ '<think>' if thinking else '</think>' }}"
    parameter = f'<｜DSML｜parameter name="input" string="true">{PATCH}</｜DSML｜parameter>'
    call = f'<｜DSML｜tool_calls>\n<｜DSML｜invoke name="apply_patch">\n{parameter}\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>'
    model = scripted.make_model(tmp_path / "model", template, {None: DONE, "<think>": f"Hm.</think>\n\n{call}"})
    server = Server(tmp_path, model, *scripted.FLAGS, "--ctx-size", 2048)
    try:
        request = {"messages": HELLO, "tools": [{"type": "custom", "custom": CUSTOM}]}
        message = server.ok(CHAT, request | {"reasoning_effort": "high"})["choices"][0]["message"]
        assert (message["reasoning_content"], message["tool_calls"][0]["custom"]["input"]) == ("Hm.", PATCH)
        assert server.ok(CHAT, request | {"reasoning_effort": "none"})["choices"][0]["message"]["content"] == DONE
    finally:
        server.close()


@pytest.mark.parametrize(
    ("route", "hosted", "forced"),
    [
        (CHAT, {"type": "web_search"}, {"type": "web_search"}),
        (RESPONSES, {"type": "web_search"}, {"type": "web_search"}),
        (RESPONSES, {"type": "mcp"}, {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "mcp"}]}),
        (MESSAGES, {"type": "web_search_20250305", "name": "web_search"}, {"type": "tool", "name": "web_search"}),
    ],
)
def test_a_hosted_tool_is_skipped_beside_others_and_refused_if_it_is_forced_or_alone(server, route, hosted, forced):
    request = {"input" if route == RESPONSES else "messages": HELLO, "max_tokens": 1}
    function = {"name": "f"} if route == MESSAGES else {"type": "function", "name": "f"}
    for more, name in [
        ({"tools": [hosted]}, "tools[0]"),
        ({"tools": [hosted, function], "tool_choice": forced}, "tool_choice"),
    ]:
        message = refusal(server, route, request | more)
        assert message.startswith(name) and "own servers" in message
    server.ok(route, request | {"tools": [hosted], "tool_choice": {"type": "none"} if route == MESSAGES else "none"})
    server.ok(route, request | {"tools": [hosted, function]})
    assert offered(server, hosted, function) == [{"name": "f"}] and f'["{hosted["type"]}"]' in server.log.read_text()
