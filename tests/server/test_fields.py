"""Each field that a client knows is used, known to be harmless, or refused by name."""

import re
import types
import typing

import pytest
import typing_extensions
from anthropic.types import message_create_params
from anthropic.types.beta import message_create_params as beta_message_create_params
from harness import HELLO
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from test_requests import CHAT, MESSAGES, PLAIN, RESPONSES, refusal

LEAST = {
    CHAT: {"messages": HELLO, "max_tokens": 1},
    PLAIN: {"prompt": "a", "max_tokens": 1},
    RESPONSES: {"input": HELLO, "max_output_tokens": 1},
    MESSAGES: {"messages": HELLO, "max_tokens": 1},
}
DECLARED = [
    (CHAT, chat_create_params.CompletionCreateParamsNonStreaming),
    (PLAIN, completion_create_params.CompletionCreateParamsNonStreaming),
    (RESPONSES, response_create_params.ResponseCreateParamsNonStreaming),
    (MESSAGES, message_create_params.MessageCreateParamsNonStreaming),
    (MESSAGES, beta_message_create_params.MessageCreateParamsNonStreaming),
]
# The declared fields that may have any value at all, by their last key.
HARMLESS = {
    # Accounts, routing and records.
    *["access_programs", "background_options", "billing_policy", "diagnostics", "fallback_credit_token", "fallbacks"],
    *["inference_geo", "metadata", "safety_identifier", "server_timeout_minutes", "service_tier", "storage_routing"],
    *["store", "user"],
    # Speed, and the cache.
    *["cache_control", "comparison_response_id", "defer_loading", "eager_input_streaming", "include_obfuscation"],
    *["mode", "prediction", "prompt_cache_breakpoint", "prompt_cache_key", "prompt_cache_retention", "speed", "ttl"],
    # Ways to trim a prompt or reasoning, which is read and sent whole.
    *["block_binding", "context", "context_management", "generate_summary", "image", "summary", "truncation"],
    # Labels of answers, of tools and of schemas.
    *["annotations", "async", "caller", "citations", "description", "encrypted_content", "id", "logprobs", "name"],
    *["output_schema", "phase", "signature", "status", "strict", "toolset_name"],
    # For hosted tools.
    *["include", "max_output_length", "max_tool_calls"],
}
# No field takes these, and they differ in length for one that goes into the prompt as it is.
NONSENSE = [-2.5, -2.512345678901234]
HEADERS = {"betas", "user_profile_id", "workspace_id"}


def variants(hint):
    """The members of a union, without what annotates them."""
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Required, typing.NotRequired, typing.Annotated):
        return variants(arguments[0])
    if origin in (typing.Union, types.UnionType):
        return [variant for argument in arguments for variant in variants(argument)]
    # A client also takes back the objects of its responses, which are the same JSON.
    return [] if hint is type(None) or hasattr(hint, "model_fields") else [hint]


def fields(hint):
    hints = typing_extensions.get_type_hints(hint, include_extras=True)
    return {key: own for key, own in hints.items() if key not in HEADERS}


def item_hint(hint):
    arguments = typing.get_args(hint)
    return arguments[0] if len(arguments) == 1 and typing.get_origin(hint) is not typing.Literal else None


def sample(hint):
    """The least value of a type."""
    if typing_extensions.is_typeddict(hint):
        needed = {
            key: own
            for key, own in fields(hint).items()
            if typing.get_origin(own) is typing.Required or key == "schema"
        }
        return {key: sample(variants(own)[0]) for key, own in needed.items()}
    if typing.get_origin(hint) is typing.Literal:
        return typing.get_args(hint)[0]
    if item := item_hint(hint):
        return [sample(variants(item)[0])]
    return {str: "f", int: 1, float: 1, bool: True}.get(hint, {})


class Outcome(typing.NamedTuple):
    error: str | None
    prompt_tokens: int
    log: str


class Survey:
    """Sends each field of each object that a route's parameters can hold, and notes what becomes of it."""

    def __init__(self, server, route):
        self.server, self.route = server, route
        self.log, self.visited = server.log.open(), set()
        self.used, self.harmless = set(), set()

    def ask(self, body):
        status, found = self.server.ask(self.route, body)
        assert status in (200, 400), (body, found)
        usage = found.get("usage", {})
        tokens = sum(usage.get(key, 0) for key in ["prompt_tokens", "input_tokens", "cache_read_input_tokens"])
        return Outcome(found["error"]["message"] if status == 400 else None, tokens, self.log.read())

    def visit(self, hint, name, place):
        """`place` puts a value of the type `hint` into a body, where it has this `name`."""
        if item := item_hint(hint):
            # A user's message ends the history, and a function stands beside each tool.
            rest = {"messages": HELLO, "input": HELLO, "tools": [{"type": "function", "name": "g"}]}.get(name, [])
            for variant in variants(item):
                self.visit(variant, name, lambda value: place([value, *rest]))
            return
        if (name, hint) in self.visited:
            return
        value = sample(hint)
        error, prompt_tokens, log = self.ask(place(value))
        assert "does not know" not in log, (name, value)
        if error:
            named = re.sub(r"\[\d+\]", "", error.split(":")[0])
            assert named.startswith(name) or name.startswith(named), (name, error)
        elif "skipped" in log:
            assert "type" in value or name == "messages.audio"
        elif all(self.ask(place(nonsense)).prompt_tokens == prompt_tokens for nonsense in NONSENSE):
            self.harmless.add(name)
            self.visited.add((name, hint))
        else:
            self.used.add(name)
            self.visited.add((name, hint))
            if typing_extensions.is_typeddict(hint):
                self.visit_fields(hint, f"{name}.", value, place)

    def visit_fields(self, hint, prefix, value, place):
        for key, own in fields(hint).items():
            for variant in variants(own):
                self.visit(variant, prefix + key, lambda part, key=key: place(value | {key: part}))


@pytest.mark.parametrize(("route", "parameters"), DECLARED, ids=["chat", "plain", "responses", "messages", "beta"])
def test_all_that_the_official_clients_declare_is_used_harmless_or_refused_by_name(serve, route, parameters):
    survey = Survey(serve("--ctx-size", 4096), route)
    tools = {} if route == PLAIN else {"tools": [{"type": "function", "name": "f"}]}
    survey.visit_fields(parameters, "", LEAST[route] | tools, lambda body: body)
    assert {"stream", "model"} <= survey.used and len(survey.used) > (15 if route == PLAIN else 40)
    assert [name for name in survey.harmless if name.rsplit(".", 1)[-1] not in HARMLESS] == []


@pytest.mark.parametrize("route", LEAST)
def test_what_vllm_and_llama_cpp_add_is_refused_unless_it_asks_for_nothing(serve, route):
    server = serve()
    for key, neutral, asking in [
        ("prompt_logprobs", None, -1 if route in (CHAT, PLAIN) else 0),
        ("prompt_embeds", None, "AAAA"),
        ("logits_processors", [], ["a.B"]),
        ("return_token_ids", False, True),
        ("return_tokens_as_token_ids", False, True),
        ("kv_transfer_params", None, {"do_remote_decode": True}),
        ("vllm_xargs", {}, {"a": 1}),
        ("min_tokens", 0, 5),
        ("n_probs", 0, 5),
        ("n_indent", 0, 4),
        ("t_max_predict_ms", -1, 100),
        ("post_sampling_probs", False, True),
        ("adaptive_target", -1.0, 0.5),
        ("min_keep", 0, 5),
        ("reasoning_format", "auto", "none"),
        ("response_fields", [], ["content"]),
        ("best_of", 1, 2),
    ]:
        server.ok(route, LEAST[route] | {key: neutral})
        assert refusal(server, route, LEAST[route] | {key: asking}).startswith(f"{key}: ")
    server.ok(route, LEAST[route] | {"cache_prompt": False, "mirostat_tau": 5, "id_slot": 0, "priority": 1})
    assert "does not know" not in server.log.read_text()


def test_a_route_refuses_what_only_the_others_do_and_logs_what_none_knows(serve):
    server, tools = serve(), [{"type": "function", "function": {"name": "f"}}]
    called = [{"role": "user", "content": "a", "tool_calls": [{"function": {"name": "f"}}]}]
    for route, more, name in [
        (RESPONSES, {"n": 2}, "n"),
        (MESSAGES, {"n": 2}, "n"),
        (MESSAGES, {"logprobs": True}, "logprobs"),
        (MESSAGES + "/count_tokens", {"documents": [{"text": "a"}]}, "documents"),
        (PLAIN, {"tools": tools}, "tools"),
        (PLAIN, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"system": "a"}, "system"),
        ("/tokenize", {"prompt": "a"}, "messages"),
        (CHAT, {"suffix": "a"}, "suffix"),
        (CHAT, {"previous_response_id": "a"}, "previous_response_id"),
        (CHAT, {"messages": called}, "messages[0].tool_calls"),
    ]:
        assert refusal(server, route, LEAST.get(route, LEAST[CHAT]) | more).startswith(f"{name}: ")
    server.ok(CHAT, {"messages": [HELLO[0] | {"mood\n": "secret"}], "max_tokens": 1, "temprature": 0})
    log = server.log.read_text()
    assert 'does not know: ["messages.mood\\n", "temprature"]' in log and "secret" not in log


@pytest.mark.parametrize("route", LEAST)
def test_two_fields_for_one_setting_are_both_honoured_or_refused(serve, route):
    server = serve()
    schema, other = {"const": {"a": 12}}, {"const": {"a": 34}}
    request = LEAST[route] | {"max_tokens": 30, "max_output_tokens": 30}

    def text(**more):
        found = server.ok(route, request | more)
        if route in (CHAT, PLAIN):
            return found["choices"][0].get("text") or found["choices"][0]["message"]["content"]
        return (found if route == MESSAGES else found["output"][-1])["content"][0]["text"]

    format = {"type": "json_schema", "schema": schema}
    for more in [
        {"response_format": {"type": "json_object"}, "json_schema": schema},
        {"response_format": {"type": "json_object", "json_schema": {"schema": schema}}},
        {"response_format": {"type": "text"}, "json_schema": schema},
        {"response_format": format, "json_schema": schema},
        {"response_format": format, "text": {"format": {"type": "json_object"}}},
        {"output_config": {"format": format}, "response_format": {"type": "json_object"}},
    ]:
        assert text(**more).replace(" ", "") == '{"a":12}'
    for stop, stop_sequences in ["12", "21"]:
        assert text(json_schema=schema, stop=stop, stop_sequences=[stop_sequences]).strip() == '{"a":'
    for more, name in [
        ({"response_format": format, "json_schema": other}, "response_format.schema"),
        ({"response_format": {"type": "json_object", "json_schema": schema}}, "response_format.json_schema.schema"),
        ({"response_format": {"type": "text", "schema": schema}}, "response_format.schema"),
        ({"repeat_penalty": 1.1, "repetition_penalty": 1.2}, "repeat_penalty"),
    ]:
        assert refusal(server, route, request | more).startswith(f"{name}: ")


def test_any_effort_or_budget_reaches_the_template(serve, tmp_path):
    template = tmp_path / "template"
    template.write_text("{{ enable_thinking }} {{ reasoning_effort }}|{{ messages[0].content }}")
    server = serve("--chat-template-file", template)

    def settings(**more):
        return server.ok("/apply-template", {"messages": HELLO} | more)["prompt"].lower().split("|")[0].split()

    assert settings() == settings(reasoning_effort="auto") == settings(thinking_budget_tokens=-1) == []
    for more in [
        {"reasoning_effort": "High"},
        {"reasoning": {"effort": "high"}},
        {"output_config": {"effort": "high"}},
        {"thinking": {"type": "enabled", "budget_tokens": 31_999}},
        {"thinking_token_budget": 31_999},
        {"reasoning": {"max_tokens": 31_999}},
        {"reasoning_effort": "low", "messages": [{"role": "system", "output_config": {"effort": "high"}}, *HELLO]},
    ]:
        assert settings(**more) == ["true", "high"]
    for more in [{"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}, {"reasoning_budget_tokens": 0}]:
        assert settings(**more)[0] == "false"
    assert settings(reasoning_effort="ultra") == settings(reasoning_effort="max")
    assert settings(reasoning_effort="some-new-effort")[0] == "true"
    differing = LEAST[CHAT] | {"reasoning_effort": "low", "reasoning": {"effort": "high"}}
    assert refusal(server, CHAT, differing).startswith("reasoning_effort: reasoning.effort")
    assert "brief" in server.ok("/apply-template", {"messages": HELLO, "verbosity": "low"})["prompt"]


def test_requests_share_cached_prompts_only_under_the_same_salt(serve):
    server, text = serve(), "The harbour wakes. " * 20
    prompts = {"messages": [{"role": "user", "content": text}], "input": text, "prompt": text}

    def is_cached(route, **salt):
        before = server.metrics()["outcore_cached_tokens_total"]
        server.ok(route, {key: prompts.get(key, value) for key, value in LEAST[route].items()} | salt)
        return server.metrics()["outcore_cached_tokens_total"] > before

    for route, least in LEAST.items():
        is_cached(route)
        salts = [{"cache_salt": route}, {"cache_salt": route}, {"cache_salt": route * 2}, {}]
        assert [is_cached(route, **salt) for salt in salts] == [False, True, False, True]
        assert refusal(server, route, least | {"cache_salt": 1}).startswith("cache_salt: ")
