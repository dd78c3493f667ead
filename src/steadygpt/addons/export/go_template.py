"""Translating a model's chat template into the Go template that Ollama takes.

The model's template is not parsed. It is rendered on short chats whose texts are stand-ins, and the
Go template is put together from the gaps: the text that it has put between the stand-ins.
The head is all that comes before the first message's text, like a system message and the tools.
"Go" is short for source in Go's template language, and an action is its `{{ ... }}`.
"""

import json
import logging
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from steadygpt.addons.chat.chat_template import render
from steadygpt.data.tokens.tokenizer import Tokenizer
from steadygpt.errors import UserError

# The stand-ins, in letters that no template holds.
_TEXT = "zqqz"  # for a message's text, and for the name of a called function
_TOOL = {"type": "function", "function": {"name": "zqname", "description": "", "parameters": {}}}
_ARGUMENTS = {"zq": 1}
_STAND_IN = re.compile("|".join(map(re.escape, [json.dumps(_TOOL), json.dumps(_ARGUMENTS), _TEXT])))

_CALL = {"type": "function", "function": {"name": _TEXT, "arguments": _ARGUMENTS}}
_TWO_CALLS = {"role": "assistant", "content": "", "tool_calls": [_CALL, _CALL]}
# The roles of a short chat that opens with each role.
_OPENINGS = {
    "user": ["user"],
    "assistant": ["assistant", "user"],
    "tool": ["tool", "assistant", "user"],
}

log = logging.getLogger(__name__)


@dataclass
class _Gaps:
    """The plain text that the model's template puts after a message's content."""

    between: dict[tuple[str, str], str]  # by the roles of that message and the next
    at_end: dict[str, str]  # by the role of the last message. It asks for the answer


def go_template(tokenizer: Tokenizer) -> str:
    """Return the Go template that writes a chat as the tokenizer's own template does.

    A gap is the fixed text that the model's template puts between two messages. In the Go template,
    `$first` is the role of the first message written, and `$last` the role of the latest one.
    """
    # The text before the chat, before the answer, before the next question, and at the very end.
    _, to_answer, to_user, ending = _gaps_in(tokenizer, ["user", "assistant", "user"])
    gaps = _Gaps(
        between={("user", "assistant"): to_answer, ("assistant", "user"): to_user},
        at_end={"user": ending},
    )
    # The Go code for tool calls, or "" without tools. This also adds to `gaps`, for tool results.
    calls = _calls_if_expressible(tokenizer, gaps)
    heads = _heads(tokenizer, has_tools=bool(calls))  # Go code for a chat's start, by first role

    # Find the first message with which the model's template can open, and write what precedes it.
    template = _action('$first := ""')
    template += _action('$last := ""')
    # In Go, `eq x a b` means x == a or x == b.
    may_open = "eq .Role " + " ".join(f'"{role}"' for role in heads)
    note_first = _if(f"and (not $first) ({may_open})", _action("$first = .Role"))
    template += _for_each(".Messages", note_first)
    for role, head in heads.items():
        template += _if(f'eq $first "{role}"', head)

    # Write each message after its gap: its content, and then any tool calls.
    message = ""
    for (last_role, role), gap in gaps.between.items():
        message += _if(f'and (eq $last "{last_role}") (eq .Role "{role}")', _literal(gap))
    message += _action(".Content") + calls + _action("$last = .Role")
    # Skip the system message, which `heads` has written, and all messages before the `$first` one.
    is_shown = 'and (ne .Role "system") (or $last (eq .Role $first))'
    template += _for_each(".Messages", _if(is_shown, message))

    # End with the text that asks for the answer.
    for role, gap in gaps.at_end.items():
        template += _if(f'eq $last "{role}"', _literal(gap))
    return template


def _gaps_in(tokenizer: Tokenizer, chat: list[Any], **variables: Any) -> list[str]:
    """Render a chat of stand-ins, and return the text before, between and after them.

    A stand-in is a nonsense text that takes the place of a message's content, a tool, or a call's
    name or arguments. An entry of `chat` is a role, or `_TWO_CALLS`, an answer with two tool calls.
    `variables` go to the model's template, and their `tools` is a list of `_TOOL`. Raise a
    `UserError` if the template does not take such a chat.
    """
    messages = []
    stand_in_count = len(variables.get("tools", ()))
    for entry in chat:
        if entry is _TWO_CALLS:
            messages.append(entry)
            stand_in_count += 4  # each call has a name and arguments
        else:
            messages.append({"role": entry, "content": _TEXT})
            stand_in_count += 1

    text = render(tokenizer, messages, day=tokenizer.conventions.chat_date, **variables)
    text = text.removeprefix(tokenizer.decode(tokenizer.opening))  # Ollama adds any BOS itself
    gaps = _STAND_IN.split(text)
    if len(gaps) != stand_in_count + 1:  # the template has dropped, repeated or rewritten one
        raise UserError("Ollama cannot express this model's chat template.")
    return gaps


# The head: all that stands before the text of the first message


def _heads(tokenizer: Tokenizer, has_tools: bool) -> dict[str, str]:
    """Return the Go code for the text before a chat's first message, by that message's role.

    Ollama drops the oldest messages of a long chat one by one, so any role may come first.
    """
    heads = {"user": _head(tokenizer, "user", has_tools)}
    other_roles = ["assistant", "tool"] if has_tools else ["assistant"]
    for role in other_roles:
        # `_head` raises if the model's template cannot start with this role. The role then gets no
        # head, and the Go template skips such messages at the start of a chat.
        with suppress(UserError):
            heads[role] = _head(tokenizer, role, has_tools)
    return heads


def _head(tokenizer: Tokenizer, role: str, has_tools: bool) -> str:
    """Return the Go code for the text before the first message, if that message has this role.

    The code chooses among variants of that text: plain, with a system message, and with tools.
    """
    chat = _OPENINGS[role]  # the roles of a short chat that opens with this role
    head = _literal(_gaps_in(tokenizer, chat)[0])  # gap 0 is the text before the first message
    with suppress(UserError):  # `_gaps_in` raises if the template takes no system message
        before_system, after_system, *_ = _gaps_in(tokenizer, ["system", *chat])
        head = _if(".System", _system_message(before_system, after_system), otherwise=head)
    if has_tools:
        head = _if(".Tools", _head_with_tools(tokenizer, role), otherwise=head)
    return head


def _head_with_tools(tokenizer: Tokenizer, role: str) -> str:
    """Return the Go code for the text before the first message, in a chat that offers tools.

    `role` is that message's. The fixed text comes from `_gaps_in`, which renders a dummy chat and
    returns what the model's template puts before, between and after its tools and messages.
    """
    chat = _OPENINGS[role]  # the roles of a short chat that opens with this role
    tools = [_TOOL, _TOOL]  # two, to see what the template puts between tools
    before_tools, between_tools, after_tools, *_ = _gaps_in(tokenizer, chat, tools=tools)
    # `$n` is the tool's index, so the separator goes before each tool but the first.
    one_tool = _if("$n", _literal(between_tools)) + _action("json $tool")
    tool_list = _for_each("$n, $tool := .Tools", one_tool)
    without_system = _literal(before_tools) + tool_list + _literal(after_tools)

    # The system message comes before the tools, and may change the text around them.
    gaps = _gaps_in(tokenizer, ["system", *chat], tools=tools)
    before_system, after_system, _, after_tools, *_ = gaps
    with_system = _system_message(before_system, after_system) + tool_list + _literal(after_tools)
    return _if(".System", with_system, otherwise=without_system)


# Calls of tools, and their results


def _calls_if_expressible(tokenizer: Tokenizer, gaps: _Gaps) -> str:
    """Return the Go code for tool calls, and add the fixed text around tool results to `gaps`.

    Return "" if the model's template has no tools. If it has tools that Ollama cannot express, warn
    and return "" too.
    """
    try:
        _head_with_tools(tokenizer, "user")  # it raises unless the tools can be listed
        return _calls(tokenizer, gaps)
    except UserError:
        if "tool_calls" in (tokenizer.conventions.chat_template or ""):
            log.warning(
                "The Modelfile has no tools, since Ollama cannot express "
                "how this template writes them."
            )
        return ""


def _calls(tokenizer: Tokenizer, gaps: _Gaps) -> str:
    """Return the Go code for tool calls, and add the fixed text around tool results to `gaps`.

    Rendering a dummy answer with two calls shows the text that opens, closes and separates calls.
    Raise a `UserError` if the two calls are not written alike.
    """
    # Each `to_x` below is the text that the model's template puts just before x.
    chat_with_result = ["user", _TWO_CALLS, "tool"]
    (
        _,  # before the user's text
        to_first_call,
        name_to_arguments,
        to_second_call,
        _,  # from the second call's name to its arguments
        to_result,
        between_results,
        to_answer,
        *_,
    ) = _gaps_in(tokenizer, [*chat_with_result, "tool", "assistant", "user"])
    ending_after_result = _gaps_in(tokenizer, chat_with_result)[-1]

    # `to_first_call` is the text that opens any answer, followed by the text that opens a call.
    answer_opening = gaps.between["user", "assistant"]
    if not to_first_call.startswith(answer_opening):
        raise UserError("It opens a call in another way than an answer.")
    call_opening = to_first_call.removeprefix(answer_opening)
    opens_alike = call_opening and to_second_call.endswith(call_opening)
    if not opens_alike or "{{" in call_opening + name_to_arguments:  # braces would begin an action
        raise UserError("Its calls are not alike.")

    # `to_second_call` is call_closing + separator + call_opening. The separator is only newlines.
    after_call = to_second_call.removesuffix(call_opening)
    call_closing = after_call.rstrip("\n")
    separator = to_second_call.removeprefix(call_closing).removesuffix(call_opening)

    gaps.between["assistant", "tool"] = to_result.removeprefix(call_closing)
    gaps.between["tool", "tool"] = between_results
    gaps.between["tool", "assistant"] = to_answer
    gaps.at_end["tool"] = ending_after_result
    with suppress(UserError):  # the template may want an answer after each result
        # The last gap follows the user's text, so the one before it lies between result and user.
        gaps.between["tool", "user"] = _gaps_in(tokenizer, [*chat_with_result, "user"])[-2]

    # `call_opening` stays plain text, not a `_literal`, because Ollama reads it from the template
    # to recognize calls in the model's output. The Go variable `$apart` means "a separator is
    # needed". It is non-empty once the answer's text or an earlier call has been written.
    call = _if("$apart", _literal(separator))
    call += call_opening + _action(".Function.Name")
    call += name_to_arguments + _action(".Function.Arguments")
    call += _literal(call_closing) + _action('$apart = "yes"')
    return _if(".ToolCalls", _action("$apart := .Content") + _for_each(".ToolCalls", call))


# Go's template language


def _action(code: str) -> str:
    return "{{ " + code + " }}"


def _literal(text: str) -> str:
    """Return an action that prints this text.

    Plain text would not do: a Modelfile trims its values, and braces would begin an action.
    """
    if not text:
        return ""
    quoted = json.dumps(text, ensure_ascii=False)
    # Write each inner quotation mark as \x22, since three in a row end the Modelfile's TEMPLATE.
    return _action(quoted.replace('\\"', "\\x22"))


def _if(condition: str, then: str, otherwise: str = "") -> str:
    else_branch = _action("else") + otherwise if otherwise else ""
    return _action(f"if {condition}") + then + else_branch + _action("end")


def _for_each(items: str, body: str) -> str:
    return _action(f"range {items}") + body + _action("end")


def _system_message(before: str, after: str) -> str:
    return _literal(before) + _action(".System") + _literal(after)
