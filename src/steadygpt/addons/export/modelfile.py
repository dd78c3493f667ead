"""Ollama's Modelfile for a GGUF file.

Ollama takes a Go template. It is derived from the model's own, by rendering chats of stand-ins and
taking the text between those.
"""

import json
import logging
import re
from contextlib import suppress
from typing import Any

from steadygpt.addons.chat.chat_template import render
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError
from steadygpt.inference.prompts import end_tokens

HEADING = "# Written by steadygpt export. Use it with: ollama create NAME -f THIS_FILE"
_SAMPLING = {"temperature": "temperature", "top_k": "top_k", "top_p": "top_p"}
_SAMPLING["repetition_penalty"] = "repeat_penalty"
_TEXT = "zqqz"
_TOOL = {"type": "function", "function": {"name": "zqname", "description": "", "parameters": {}}}
_ARGUMENTS = {"zq": 1}
_CALL = {"type": "function", "function": {"name": _TEXT, "arguments": _ARGUMENTS}}
# A short chat that opens with each role.
_OPENINGS = {
    "user": ["user"],
    "assistant": ["assistant", "user"],
    "tool": ["tool", "assistant", "user"],
}

log = logging.getLogger(__name__)


def modelfile(tokenizer: Tokenizer, gguf_name: str, context_length: int) -> str:
    template = "{{ .Prompt }}"
    if tokenizer.conventions.chat_template:
        template = _Deriver(tokenizer).template()
    lines = [HEADING, f'FROM "./{gguf_name}"', f'TEMPLATE """{template}"""']
    lines += [f'PARAMETER stop "{tokenizer.decode([end])}"' for end in end_tokens(tokenizer)]
    lines.append(f"PARAMETER num_ctx {min(context_length, 4096)}")
    stated = {"repetition_penalty": 1.0} | tokenizer.conventions.generation  # Ollama's own is 1.1
    lines += [
        f"PARAMETER {_SAMPLING[k]} {stated[k]}" for k in _SAMPLING if stated.get(k) is not None
    ]
    return "\n".join(lines) + "\n"


def _literal(text: str) -> str:
    """As an action, since a Modelfile trims its values, and braces would begin one."""
    quoted = json.dumps(text, ensure_ascii=False).replace('\\"', "\\x22")
    return _do(quoted) if text else ""


def _do(action: str) -> str:
    return "{{ " + action + " }}"


def _if(condition: str, then: str, otherwise: str = "") -> str:
    return _do(f"if {condition}") + then + (otherwise and _do("else") + otherwise) + _do("end")


def _each(items: str, body: str) -> str:
    return _do(f"range {items}") + body + _do("end")


def _system(before: str, after: str) -> str:
    return _literal(before) + _do(".System") + _literal(after)


class _Deriver:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer

    def _between(self, *roles: Any, count: int = 0, **variables: Any) -> list[str]:
        """What stands around the texts of such a chat. A role may be a whole message."""
        chat = [
            each if isinstance(each, dict) else {"role": each, "content": _TEXT} for each in roles
        ]
        text = render(self.tokenizer, chat, day=self.tokenizer.conventions.chat_date, **variables)
        text = text.removeprefix(self.tokenizer.decode(self.tokenizer.opening))  # Ollama adds it
        texts = "|".join(
            re.escape(each) for each in (json.dumps(_TOOL), json.dumps(_ARGUMENTS), _TEXT)
        )
        if len(parts := re.split(texts, text)) != (count or len(roles)) + 1:
            raise UserError("Ollama cannot express this model's chat template.")
        return parts

    def template(self) -> str:
        _, to_answer, to_user, ending = self._between("user", "assistant", "user")
        # By the kinds of two neighbouring messages, what stands between them.
        joints = {("user", "assistant"): to_answer, ("assistant", "user"): to_user}
        endings = {"user": ending}
        try:
            self._head_with_tools("user")
            calls = self._calls(joints, endings)
        except UserError:
            calls = ""
            if "tool_calls" in (self.tokenizer.conventions.chat_template or ""):
                log.warning(
                    "The Modelfile has no tools, since Ollama cannot express "
                    "how this template writes them."
                )

        # Ollama drops the oldest messages of a long chat one by one, so any role may come first.
        # If the model's template cannot open with that role, the message is left out too.
        heads = {"user": self._head("user", bool(calls))}
        for role in ("assistant", "tool") if calls else ("assistant",):
            with suppress(UserError):
                heads[role] = self._head(role, bool(calls))
        may_open = "eq .Role " + " ".join(f'"{role}"' for role in heads)
        find_first = _each(
            ".Messages", _if(f"and (not $first) ({may_open})", _do("$first = .Role"))
        )
        head = "".join(_if(f'eq $first "{role}"', text) for role, text in heads.items())

        between = "".join(
            _if(f'and (eq $last "{last}") (eq .Role "{role}")', _literal(text))
            for (last, role), text in joints.items()
        )
        message = between + _do(".Content") + calls + _do("$last = .Role")
        is_shown = 'and (ne .Role "system") (or $last (eq .Role $first))'
        messages = _each(".Messages", _if(is_shown, message))
        ends = "".join(_if(f'eq $last "{role}"', _literal(text)) for role, text in endings.items())
        variables = _do('$first := ""') + _do('$last := ""')
        return variables + find_first + head + messages + ends

    def _head(self, role: str, has_tools: bool) -> str:
        """Returns all that stands before the text of a first message of this role."""
        head = _literal(self._between(*_OPENINGS[role])[0])
        with suppress(UserError):  # it may take no system message
            before, after, *_ = self._between("system", *_OPENINGS[role])
            head = _if(".System", _system(before, after), head)
        return _if(".Tools", self._head_with_tools(role), head) if has_tools else head

    def _head_with_tools(self, role: str) -> str:
        """Returns the same for a chat that has a list of tools."""
        chat = _OPENINGS[role]
        two: dict[str, Any] = {"tools": [_TOOL, _TOOL]}
        first, comma, last, *_ = self._between(*chat, count=len(chat) + 2, **two)
        before, after, _, last_with_system, *_ = self._between(
            "system", *chat, count=len(chat) + 3, **two
        )
        listed = _each("$n, $tool := .Tools", _if("$n", _literal(comma)) + _do("json $tool"))
        with_system = _system(before, after) + listed + _literal(last_with_system)
        return _if(".System", with_system, _literal(first) + listed + _literal(last))

    def _calls(self, joints: dict[tuple[str, str], str], endings: dict[str, str]) -> str:
        """Returns how an answer's calls are written, and adds what stands around their results."""
        calling = {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}
        chat = "user", calling, "tool", "tool", "assistant", "user"
        _, to_call, inside, to_next, _, to_tool, tools_apart, to_answer, *_ = self._between(
            *chat, count=9
        )
        ending = self._between(*chat[:3], count=6)[-1]
        if not to_call.startswith(joints["user", "assistant"]):
            raise UserError("It opens a call in another way than an answer.")
        opens = to_call.removeprefix(joints["user", "assistant"])
        if not (opens and to_next.endswith(opens)) or "{{" in opens + inside:
            raise UserError("Its calls are not alike.")
        closes = to_next.removesuffix(opens).rstrip("\n")
        apart = to_next.removeprefix(closes).removesuffix(opens)
        joints["assistant", "tool"] = to_tool.removeprefix(closes)
        joints["tool", "tool"], joints["tool", "assistant"] = tools_apart, to_answer
        endings["tool"] = ending
        with suppress(UserError):  # it may want an answer after each result
            joints["tool", "user"] = self._between(*chat[:3], "user", count=7)[-2]
        # Ollama finds a call in the model's text by the plain text that opens one here.
        call = opens + _do(".Function.Name") + inside + _do(".Function.Arguments")
        call = _if("$apart", _literal(apart)) + call + _literal(closes) + _do('$apart = "yes"')
        return _if(".ToolCalls", _do("$apart := .Content") + _each(".ToolCalls", call))
