"""Renders chat templates as transformers does, while treating them as untrusted code.

A template first renders in this process, under a meter. If it exceeds the meter's budget, it
renders again in a child process, under the documented limits. Both give the same text.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from jinja2 import TemplateSyntaxError, UndefinedError

from server.errors import LaunchError
from server.frontend.errors import TextError
from server.frontend.text import template_process
from server.frontend.text.template_meter import MeteredTemplate, OverBudgetError

_Messages = Sequence[Mapping[str, object]]

_REMEDY = "Fix it, or give another with --chat-template."
# The meter's budgets, in characters and CPU seconds: on the event loop, and on a thread.
_QUICK_SIZE, _QUICK_S = 2**18, 0.005
_METERED_SIZE, _METERED_S = 2**23, 0.2  # about what it costs to render again in a child process
_MESSAGE_CHARS = 1000
_RERANK_ROLES = ("query", "document")


class ChatTemplate:
    def __init__(
        self, source: str, origin: str, named_tokens: Mapping[str, str], *, for_tools: bool = False
    ) -> None:
        """Compile and try the template, so that a broken one fails the start and not a request."""
        self.source = source
        tools: list[object] | None = [] if for_tools else None
        self._defaults = {**named_tokens, "tools": tools, "documents": None}
        try:
            self._metered = MeteredTemplate(source)
            self._trial_render()
        except TextError:
            pass  # The template works, but refuses this shape of conversation.
        except TemplateSyntaxError as error:
            raise LaunchError(
                f"The chat template in {origin} has an error on line {error.lineno}: "
                f"{str(error.message).rstrip('.')}. {_REMEDY}"
            ) from error
        except Exception as error:
            raise LaunchError(
                f"The chat template in {origin} fails on a one-line chat: {error}. {_REMEDY}"
            ) from error

    @property
    def is_for_reranking(self) -> bool:
        """Detect a reranker's template by its roles, or by yes and no, as SGLang's have."""
        return self.names_rerank_roles or self._has_literals("yes", "no")

    @property
    def names_rerank_roles(self) -> bool:
        """Detect the roles that reranker templates for sentence-transformers and vLLM use."""
        return self._has_literals(*_RERANK_ROLES)

    def render(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> str:
        """Render a chat. This can block for seconds, so call it off the event loop."""
        with _as_text_errors():
            return self._render(self._context(messages, add_generation_prompt, variables))

    def render_if_quick(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> str | None:
        """Render a small chat on the event loop, or return None after a few milliseconds."""
        context = self._context(messages, add_generation_prompt, variables)
        with _as_text_errors(), suppress(OverBudgetError):
            return self._metered.render(context, size=_QUICK_SIZE, seconds=_QUICK_S)
        return None

    def probe(
        self, messages: _Messages, add_generation_prompt: bool = True, **variables: object
    ) -> str:
        """Render a sample chat to learn how the template behaves. Return "" if it is refused."""
        try:
            return self.render(messages, add_generation_prompt, variables)
        except TextError:
            return ""

    def _has_literals(self, *words: str) -> bool:
        return all(f'"{word}"' in self.source or f"'{word}'" in self.source for word in words)

    def _trial_render(self) -> None:
        try:
            self._render(self._context([{"role": "user", "content": "Hello"}], True, {}))
        except UndefinedError:
            if not self.is_for_reranking:
                raise
            pair = [{"role": role, "content": "Hello"} for role in _RERANK_ROLES]
            self._render(self._context(pair, False, {}))

    def _context(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> dict[str, object]:
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return {**self._defaults, **variables, **chat}

    def _render(self, context: Mapping[str, object]) -> str:
        with suppress(OverBudgetError):
            return self._metered.render(context, size=_METERED_SIZE, seconds=_METERED_S)
        return template_process.render(self.source, context)


@contextmanager
def _as_text_errors() -> Iterator[None]:
    try:
        yield
    except OSError:  # The child process could not start, which is not the request's fault.
        raise
    except Exception as error:  # A template can raise anything on input that it did not expect.
        reason = str(error)[:_MESSAGE_CHARS]
        raise TextError(f"The chat template refused these messages: {reason}") from error
