"""Chat templates, rendered as transformers renders them. A template is untrusted code.

Ordinary templates and chats render here, under a meter. What the meter will not allow is rendered
again in a child process, under the stated limits. Both give the same text.
"""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING

from jinja2 import TemplateSyntaxError, UndefinedError

from server.errors import LaunchError
from server.frontend.errors import TextError
from server.frontend.text.template_meter import MeteredTemplate, OverBudgetError

if TYPE_CHECKING:
    from server.frontend.text.template_probes import TemplateAbilities

_Messages = Sequence[Mapping[str, object]]

_REMEDY = "Mend it, or give another with --chat-template."
_QUICK_SIZE, _QUICK_S = 2**18, 0.005
_METERED_SIZE, _METERED_S = 2**23, 0.1
_MESSAGE_CHARS = 1000
_RERANK_ROLES = ("query", "document")


class ChatTemplate:
    def __init__(
        self,
        source: str,
        origin: str,
        special_tokens: Mapping[str, str],
        *,
        for_tools: bool = False,
    ) -> None:
        """Compiles and tries the template, so that a broken one fails the start, not a request."""
        self.source = source
        self._defaults: dict[str, object] = {
            **special_tokens,
            "tools": [] if for_tools else None,
            "documents": None,
        }
        self._metered: MeteredTemplate | None = None
        try:
            with suppress(OverBudgetError):
                self._metered = MeteredTemplate(source)
            self._try_out()
        except TextError:
            pass  # It works, and wants another shape of conversation.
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
        """Whether it is a reranker's. Those for SGLang take two messages in order, of any role."""
        return self.names_rerank_roles or self._quotes("yes", "no")

    @property
    def names_rerank_roles(self) -> bool:
        """As a reranker's does for sentence-transformers and vLLM."""
        return self._quotes(*_RERANK_ROLES)

    @cached_property
    def abilities(self) -> "TemplateAbilities":
        """The first use blocks as `render` does."""
        from server.frontend.text.template_probes import probe_abilities

        return probe_abilities(self)

    def render(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> str:
        """May block for up to the time limit, so call it off the event loop."""
        with _blaming_the_request():
            return self._render(self._variables(messages, add_generation_prompt, variables))

    def render_if_quick(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> str | None:
        """For a small chat, on the event loop. Gives up after a few milliseconds."""
        merged = self._variables(messages, add_generation_prompt, variables)
        with _blaming_the_request():
            return self._render_metered(merged, _QUICK_SIZE, _QUICK_S)

    def _quotes(self, *words: str) -> bool:
        return all(f'"{word}"' in self.source or f"'{word}'" in self.source for word in words)

    def _try_out(self) -> None:
        try:
            self._render(self._variables([{"role": "user", "content": "Hello"}], True, {}))
        except UndefinedError:
            if not self.is_for_reranking:
                raise
            pair = [{"role": role, "content": "Hello"} for role in _RERANK_ROLES]
            self._render(self._variables(pair, False, {}))

    def _variables(
        self, messages: _Messages, add_generation_prompt: bool, variables: Mapping[str, object]
    ) -> dict[str, object]:
        chat = {"messages": messages, "add_generation_prompt": add_generation_prompt}
        return {**self._defaults, **variables, **chat}

    def _render(self, variables: Mapping[str, object]) -> str:
        if (text := self._render_metered(variables, _METERED_SIZE, _METERED_S)) is not None:
            return text
        from server.frontend.text import template_process  # Most servers never need it.

        return template_process.render(self.source, variables)

    def _render_metered(
        self, variables: Mapping[str, object], size: int, seconds: float
    ) -> str | None:
        if self._metered is None:
            return None
        try:
            return self._metered.render(variables, size=size, seconds=seconds)
        except OverBudgetError:
            return None


@contextmanager
def _blaming_the_request() -> Iterator[None]:
    try:
        yield
    except OSError:  # No child could be started, which is no fault of the request.
        raise
    except Exception as error:  # A template can raise anything on input that it did not expect.
        reason = str(error)[:_MESSAGE_CHARS]
        raise TextError(f"The chat template refused these messages: {reason}") from error
