"""Decides how a chat's reply is parsed, and which grammar constrains it."""

from typing import NamedTuple

from msgspec import structs

from server.core.protocol import END_THINK, THINK
from server.frontend.errors import InvalidRequestError
from server.frontend.grammar.constraint import Constraint
from server.frontend.parsers import schemas
from server.frontend.parsers.abilities import probe_abilities
from server.frontend.parsers.lark import LarkBuilder, TextInput, ToolFunction
from server.frontend.parsers.reply import ReasoningState, ReplyFormat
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
        suffix = f"\n{END_THINK}\n\n" if reasoning == "begun" else ""
        reasoning = "none"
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
        has_strict_tool = any(function.get("strict") for function in functions)
        if is_forced or answer or has_strict_tool or chat.tool_grammars:
            lark = LarkBuilder(_callable_functions(chat), parallel=reply.parallel)
            start = _calls_rule(lark, syntax, answer, is_forced=is_forced)
            if reasoning != "none" and not (is_forced or answer) and syntax.marks_every_call:
                # Treat the reasoning as text, since a model may call before it closes <think>.
                text = lark.text_without(*syntax.openers.strings)
                start = f"{lark.marker(THINK)}? ({text}? {lark.marker(END_THINK)})* {start}"
                return ReplyPlan(reply, lark.constraint(start), suffix)
            constraint = lark.constraint(start)
    if constraint is not None and reply.reasoning != "none":
        opening = THINK if reply.reasoning == "possible" else None
        constraint = structs.replace(constraint, reasoning_start=opening, reasoning_end=END_THINK)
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


def _callable_functions(chat: Chat) -> list[ToolFunction]:
    choice, functions = chat.tool_choice, []
    for function in (tool["function"] for tool in chat.tools):
        name, is_strict = function["name"], bool(function.get("strict"))
        if isinstance(choice, NamedTool) and choice.name != name:
            continue
        if grammar := chat.tool_grammars.get(name):
            (key,) = schemas.properties(function["parameters"])
            functions.append(ToolFunction(name, {}, is_strict, TextInput(key, grammar)))
        elif choice == "auto" and not is_strict:
            functions.append(ToolFunction(name, {"type": "object"}, is_strict))
        else:
            parameters = schemas.close_objects(function.get("parameters"))
            functions.append(ToolFunction(name, parameters, is_strict))
    return functions


def _calls_rule(
    lark: LarkBuilder, syntax: ToolSyntax, answer: Constraint | None, *, is_forced: bool
) -> str:
    if is_forced:
        return syntax.calls_rule(lark)
    if answer is None:
        return syntax.text_or_calls_rule(lark)
    if answer.kind != "json_schema":
        message = f"{answer.param} cannot be used with tools. Use a JSON schema."
        raise InvalidRequestError(answer.param, message)
    return f"{syntax.calls_rule(lark)} | {lark.part(answer)}"
