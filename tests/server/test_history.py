"""One odd message never ends a conversation, and none is dropped."""

import json

import pytest
from harness import HELLO, TINY, outcore
from test_requests import CHAT, MESSAGES, PLAIN, RESPONSES, refusal

TEMPLATE = (
    "{# tools <tool_call> #}{% for it in messages %}[{{ it.role }}:{{ it.reasoning_content }}{{ it.content }}"
    "{% for call in it.tool_calls or [] %}{{ call.function.name }}{{ call.function.arguments | tojson }}{% endfor %}]"
    "{% endfor %}"
)
UNSEEN = "[{} was here, but could not be seen: only plain text can be read.]"
ANSWER = {"role": "assistant", "content": "so"}
PARTS = [
    (CHAT, {"type": "image_url", "image_url": {"url": "data:image/png;base64,AAAA"}}, "An image"),
    (CHAT, {"type": "input_audio", "input_audio": {"data": "AAAA", "format": "wav"}}, "A recording"),
    (CHAT, {"type": "file", "file": {"file_id": "a"}}, "A file"),
    (CHAT, {"type": "hologram"}, "An attachment"),
    (RESPONSES, {"type": "input_image", "image_url": "data:image/png;base64,AAAA"}, "An image"),
    (RESPONSES, {"type": "input_file", "file_id": "a"}, "A file"),
    (MESSAGES, {"type": "image", "source": {"type": "base64", "data": "AAAA"}}, "An image"),
    (MESSAGES, {"type": "document", "source": {"type": "base64", "data": "AAAA"}}, "A document"),
]


@pytest.fixture
def server(serve, tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    return serve("--chat-template-file", tmp_path / "template")


def body(route, messages):
    return {"input" if route == RESPONSES else "messages": messages, "max_tokens": 4, "temperature": 0}


def reading(server, route, messages):
    """What tells prompts apart on any route: their length, and the random model's answer."""
    found = server.ok(route, body(route, messages))
    usage = found["usage"]
    if route == CHAT:
        return usage["prompt_tokens"], found["choices"][0]["message"]["content"]
    text = "".join(part["text"] for it in found.get("output", [found]) for part in it["content"])
    return usage["input_tokens"] + usage.get("cache_read_input_tokens", 0), text


def prompt(server, messages):
    return server.ok("/apply-template", {"messages": messages})["prompt"]


def user(*parts):
    return {"role": "user", "content": list(parts)}


def round_trip(route, *parts):
    """A call, and a result with these parts."""
    if route == RESPONSES:
        call = {"type": "function_call", "call_id": "a", "name": "f", "arguments": "{}"}
        return [call, {"type": "function_call_output", "call_id": "a", "output": list(parts)}]
    if route == MESSAGES:
        call = {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]}
        return [call, user({"type": "tool_result", "tool_use_id": "a", "content": list(parts)})]
    call = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "f", "arguments": "{}"}}]}
    return [call, {"role": "tool", "tool_call_id": "a", "content": list(parts)}]


def test_what_is_not_text_becomes_a_line_unless_the_user_is_asking_about_it_now(server):
    for route, part, noun in PARTS:
        line = {"type": "text", "text": UNSEEN.format(noun)}
        for history in [
            lambda it: [user(it), ANSWER, *HELLO],
            # The user types on after a refusal, and the client keeps the message that was refused.
            lambda it: [user(it), *HELLO],
            lambda it, route=route: [*HELLO, *round_trip(route, it)],
        ]:
            assert reading(server, route, history(part)) == reading(server, route, history(line))
        assert "[2].content[1].type: " in refusal(server, route, body(route, [*HELLO, ANSWER, user(line, part)]))
        assert refusal(server, route, body(route, [user(part), {"role": "system", "content": "s"}]))
    assert refusal(server, MESSAGES, body(MESSAGES, [user(PARTS[-1][1]), ANSWER]))
    beside = HELLO[0] | {"images": ["AAAA"]}
    assert refusal(server, CHAT, body(CHAT, [beside])).startswith("messages[0].images: ")
    assert UNSEEN.format("An image") in prompt(server, [beside, ANSWER, *HELLO])


def test_documents_and_results_that_are_text_are_read(server):
    document = {"type": "document", "title": "T", "source": {"type": "text", "media_type": "text/plain", "data": "d"}}
    found = {"type": "search_result", "title": "U", "source": "S", "content": [{"type": "text", "text": "e"}]}
    assert prompt(server, [user(document, found)]) == "[user:T\nd\nU\nS\ne]"
    legacy = {"role": "assistant", "content": None, "function_call": {"name": "f", "arguments": '{"a": 1}'}}
    result = {"role": "function", "name": "f", "content": {"b": 2}}
    assert prompt(server, [*HELLO, legacy, result]) == '[user:Hello][assistant:f{"a": 1}][tool:{"b":2}]'
    shell = [
        {"type": "shell_call", "call_id": "a", "action": {"commands": ["ls"]}},
        {"type": "shell_call_output", "call_id": "a", "output": [{"stdout": "b"}]},
    ]
    plain = [
        {"type": "function_call", "call_id": "a", "name": "shell", "arguments": '{"action": {"commands": ["ls"]}}'},
        {"type": "function_call_output", "call_id": "a", "output": '[{"stdout":"b"}]'},
    ]
    assert reading(server, RESPONSES, [*HELLO, *shell]) == reading(server, RESPONSES, [*HELLO, *plain])
    passing = {"role": "system", "content": "s", "clear_at": "next_user_message"}
    assert "[system:s]" in prompt(server, [*HELLO, passing])
    assert "[system:s]" not in prompt(server, [*HELLO, passing, ANSWER, *HELLO])


def test_half_of_a_surrogate_pair_is_a_replacement_character(server):
    for route in [CHAT, RESPONSES, MESSAGES]:
        assert reading(server, route, [user("a\ud83d")]) == reading(server, route, [user("a\ufffd")])
    assert server.ok(PLAIN, {"prompt": "\ude00a", "echo": True, "max_tokens": 0})["choices"][0]["text"] == "\ufffda"
    assert server.ok("/tokenize", {"content": "\ud83d"}) == server.ok("/tokenize", {"content": "\ufffd"})
    call = {"function": {"name": "f", "arguments": json.dumps({"a": "😀\ud83d"})}}
    assert 'f{"a": "😀\ufffd"}' in prompt(server, [*HELLO, {"role": "assistant", "tool_calls": [call]}])


def test_a_reference_to_a_stored_item_says_what_to_set(server):
    for item in [{"type": "item_reference", "id": "msg_1"}, {"id": "msg_1"}]:
        message = refusal(server, RESPONSES, body(RESPONSES, [*HELLO, item, *HELLO]))
        assert message.startswith("input[1]: ") and "set store: false" in message


def test_run_reads_a_file_of_messages_as_the_server_reads_a_request(server, tmp_path):
    def run(messages):
        (tmp_path / "messages").write_text(json.dumps(messages))
        flags = ["--messages", tmp_path / "messages", "--chat-template-file", tmp_path / "template"]
        return outcore(tmp_path, "run", TINY / "qwen3", "--device", "cpu", "--json", "-n", 1, *flags)

    image = PARTS[0][1]
    messages = [
        {"role": "human", "content": ["a\ud83d", image]},
        {"role": "AI", "reasoning_content": "b", "reasoning": "b", "refusal": "c"},
        *round_trip(MESSAGES, "d"),
        {"role": "User", "content": "e", "mood": 1},
    ]
    expected = f"[user:a\ufffd\n{UNSEEN.format('An image')}][assistant:bc][assistant:f{{}}][tool:d][user:e]"
    done = run(messages)
    assert server.ok("/detokenize", {"tokens": json.loads(done.stdout)["prompt_tokens"]})["content"] == expected
    assert prompt(server, messages) == expected and "messages.mood" in done.stderr
    for wrong in [[{"role": "narrator", "content": "a"}], [{"role": "user", "text": "a"}], [user(image)], []]:
        done = run(wrong)
        assert done.returncode == 1 and refusal(server, CHAT, {"messages": wrong}) in done.stderr


def test_a_tools_image_may_come_beside_its_result_or_after_it(server):
    done, image, document = {"type": "text", "text": "done"}, PARTS[0][1], PARTS[-1][1]
    history = [*HELLO, *round_trip(CHAT, done)]
    relayed = user({"type": "text", "text": "Attached image(s) from tool result:"}, image)
    assert prompt(server, [*history, relayed]).endswith(UNSEEN.format("An image") + "]")
    assert refusal(server, CHAT, body(CHAT, [*history, user(image)]))
    call, result = round_trip(MESSAGES, done)
    assert server.ok(MESSAGES, body(MESSAGES, [*HELLO, call, user(*result["content"], document)]))


def test_results_take_the_order_of_their_calls(server):
    calls = [{"id": name, "function": {"name": name, "arguments": "{}"}} for name in "abc"]
    results = [{"role": "tool", "tool_call_id": name, "content": name.upper()} for name in "cab"]
    found = prompt(server, [*HELLO, {"role": "assistant", "tool_calls": calls}, *results])
    assert found.endswith("[tool:A][tool:B][tool:C]")
