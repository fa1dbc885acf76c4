"""Prints the parsing cases of llama.cpp's `tests/test-chat.cpp` as JSON, for the templates that match a pattern.

    llama_cpp_cases.py FILE PATTERN

It understands as much C++ as those cases use, and fails on one that it cannot read.
"""

import json
import re
import sys
from pathlib import Path

TOKEN = re.compile(
    r'//[^\n]*|/\*.*?\*/|R"(?P<fence>\w*)\(.*?\)(?P=fence)"|"(?:\\.|[^"\\])*"|\'(?:\\.|[^\'\\])*\'|\w+|\S', re.DOTALL
)
MESSAGE = ["role", "content", "parts", "calls", "reasoning"]
TYPES = [["common_chat_tool"], ["common_chat_msg"], ["const", "char", "*"], ["const", "std", ":", ":", "string"]]
FIELDS = {"reasoning_content": "reasoning"}


def assistant(content="", reasoning="", name="", arguments="", call_id=""):
    calls = [[name, arguments, call_id]] if name else []
    return {"role": "assistant", "content": content, "reasoning": reasoning, "calls": calls}


def with_calls(reasoning, content, calls):
    return assistant(content, reasoning) | {"calls": calls}


HELPERS = {
    "simple_assist_msg": assistant,
    "message_with_tool_calls": lambda name, arguments: assistant("", "", name, arguments),
    "message_with_content_and_tool_call": lambda content, name, arguments: assistant(content, "", name, arguments),
    "message_with_tool_calls_and_reasoning": lambda name, given, reasoning: assistant("", reasoning, name, given),
    "message_with_reasoning_and_tool_call": lambda reasoning, name, given: assistant("", reasoning, name, given),
    "message_with_reasoning_content_and_multiple_tool_calls": with_calls,
}


class Source:
    def __init__(self, text):
        self.tokens = [it[0] for it in TOKEN.finditer(text) if not it[0].startswith(("//", "/*"))]
        self.at = 0
        self.names = {"true": True, "false": False}

    def sees(self, *tokens):
        return self.tokens[self.at : self.at + len(tokens)] == list(tokens)

    def eat(self, *tokens):
        found = self.sees(*tokens)
        self.at += len(tokens) if found else 0
        return found

    def take(self):
        self.at += 1
        return self.tokens[self.at - 1]

    def values(self, closer):
        values = []
        while not self.eat(closer):
            values.append(self.value())
            self.eat(",")
        return values

    def value(self):
        value = self.term()
        while self.eat("+"):
            value += self.term()
        return value

    def term(self):
        if self.tokens[self.at].endswith('"'):
            text = ""
            while self.tokens[self.at].endswith('"'):
                token = self.take()
                is_raw = token.startswith("R")
                text += token[token.index("(") + 1 : token.rindex(")")] if is_raw else json.loads(token, strict=False)
            return text
        token = self.take()
        if token == "{":
            return self.values("}")
        if self.eat("("):
            return HELPERS[token](*self.values(")"))
        return token if token.startswith("COMMON_") else self.names[token]

    def definition(self):
        """Reads what follows a variable's type. One that cannot be read is an error only in a case that uses it."""
        name = self.take()
        self.names.pop(name, None)
        try:
            if self.eat(";"):
                self.names[name] = assistant()
            elif self.eat("=") or self.sees("{"):
                self.names[name] = self.value()
        except (KeyError, ValueError):
            pass

    def case(self):
        case = {"reply": self.values(")")[0], "expect": assistant()}
        while not self.eat(".", "run"):
            self.eat(".")
            method = self.take()
            self.eat("(")
            (value,) = self.values(")") or [True]
            if method == "expect":
                case["expect"] = dict(value)
            elif method in ("expect_content", "expect_reasoning", "expect_tool_calls"):
                case["expect"][method.split("_")[-1]] = value
            elif method == "messages":
                case[method] = [dict(it if isinstance(it, dict) else zip(MESSAGE, it, strict=False)) for it in value]
            else:
                case[method] = value
        return case

    def cases(self, pattern):
        templates = []
        while self.at < len(self.tokens):
            name = self.tokens[self.at]
            if self.sees("auto") and self.tokens[self.at + 3] in HELPERS:
                self.at += 1
                self.definition()
            elif any(self.eat(*kind) for kind in TYPES):
                self.definition()
            elif self.eat("auto", "&", "path", ":") and self.sees("{"):
                self.names["path"] = self.value()
            elif self.eat("=", "peg_tester", "("):
                named = self.value() if self.sees("path") or self.tokens[self.at].endswith('"') else []
                templates = [it for it in ([named] if isinstance(named, str) else named) if re.search(pattern, it)]
            elif templates and self.eat(".", "test", "("):
                case = self.case()
                yield from (case | {"template": template} for template in templates)
            elif templates and isinstance(self.names.get(name), dict) and self.eat(name, "."):
                field = self.take()
                self.eat("=")
                self.names[name][FIELDS.get(field, field)] = self.value()
            else:
                self.at += 1


if __name__ == "__main__":
    print(json.dumps(list(Source(Path(sys.argv[1]).read_text(encoding="utf-8")).cases(sys.argv[2]))))
