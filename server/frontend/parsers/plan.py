"""Decides how a chat's reply is parsed, and which grammar constrains it."""

from typing import NamedTuple

import msgspec
from msgspec import structs

from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint
from server.frontend.parsers import schemas
from server.frontend.parsers.abilities import probe_abilities
from server.frontend.parsers.lark import LarkBuilder, ToolFunction
from server.frontend.parsers.reply import END_THINK, THINK, ReasoningState, ReplyFormat
from server.frontend.parsers.syntax import ToolSyntax
from server.frontend.parsers.tools import choose_syntax
from server.frontend.request import Chat, NamedTool
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.options import ChatOptions, has_think_tags


class ReplyPlan(NamedTuple):
    reply_format: ReplyFormat
    constraint: Constraint | None
    prompt_suffix: str


def plan_reply(
    chat: Chat, prompt: str, answer: Constraint | None, template: ChatTemplate, options: ChatOptions
) -> ReplyPlan:
    """Plan the reply to `prompt`, the rendered chat. `answer` constrains the reply's text."""
    is_forced, parser = chat.forces_call, options.reasoning_parser_for(template.source)
    may_reason, suffix = parser or has_think_tags(template.source), ""
    reasoning = _reasoning_state(chat, prompt, parser) if may_reason else "none"
    if parser is None and (is_forced or answer):
        # Reasoning would be part of the text and break its format, so the reply may have none.
        reasoning, suffix = "none", f"\n{END_THINK}\n\n" if reasoning == "begun" else ""
    reply = ReplyFormat(reasoning=reasoning, reports_reasoning=parser is not None)
    constraint = answer
    if tools := chat.offered_tools:
        syntax = choose_syntax(options.tool_call_parser, template.source)
        # A model that was not trained on tools does not know when to stop calling them.
        is_single = isinstance(chat.tool_choice, NamedTool) or (
            is_forced and not probe_abilities(template).shows_tools
        )
        functions = [tool["function"] for tool in tools]
        reply = structs.replace(
            reply,
            syntax=syntax,
            functions={spec["name"]: spec.get("parameters") or {} for spec in functions},
            parallel=chat.parallel_tool_calls and not is_single,
            text_or_calls=answer is not None,
        )
        if is_forced or answer or any(function.get("strict") for function in functions):
            constraint = _calls_constraint(chat, syntax, answer, parallel=reply.parallel)
    if constraint is not None and reply.reasoning != "none":
        start = THINK if reply.reasoning == "possible" else None
        constraint = structs.replace(constraint, reasoning_start=start, reasoning_end=END_THINK)
    return ReplyPlan(reply, constraint, suffix)


def _reasoning_state(chat: Chat, prompt: str, parser: str | None) -> ReasoningState:
    if chat.continue_final_message and (written := chat.messages[-1]["content"].strip()):
        is_open = written.rfind(THINK) > written.rfind(END_THINK)
        return "begun" if is_open and THINK in prompt else "none"
    end = prompt.rstrip()
    if end.endswith(END_THINK):  # This is how templates disable reasoning.
        return "none"
    always_reasons = parser not in (None, "qwen3")  # Such a model may leave out the opening tag.
    return "begun" if end.endswith(THINK) or always_reasons else "possible"


def _calls_constraint(
    chat: Chat, syntax: ToolSyntax, answer: Constraint | None, *, parallel: bool
) -> Constraint:
    choice, functions = chat.tool_choice, []
    for tool in chat.tools:
        name, is_strict = tool["function"]["name"], bool(tool["function"].get("strict"))
        if choice == "auto" and not is_strict:
            functions.append(ToolFunction(name, {"type": "object"}, is_strict))
        elif not isinstance(choice, NamedTool) or choice.name == name:
            parameters = schemas.close_objects(tool["function"].get("parameters"))
            functions.append(ToolFunction(name, parameters, is_strict))
    lark = LarkBuilder(functions, parallel=parallel)
    if choice == "auto" and answer is None:
        return lark.constraint(syntax.text_or_calls_rule(lark))
    start = syntax.calls_rule(lark)
    if choice == "auto" and answer is not None:
        start += " | " + lark.json(_answer_schema(answer), is_strict=True, param=answer.param)
    return lark.constraint(start)


def _answer_schema(answer: Constraint) -> schemas.Schema:
    if answer.kind != "json_schema":
        message = f"{answer.param} cannot be used with tools. Use a JSON schema."
        raise InvalidRequestError(answer.param, message)
    try:
        return msgspec.json.decode(answer.source, type=dict)
    except (msgspec.DecodeError, RecursionError) as error:
        message = f"{answer.param} is not a JSON schema: {error}."
        raise InvalidRequestError(answer.param, message) from None
