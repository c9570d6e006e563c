"""Short ways to write chats, for the tests that fit them to templates."""

from server.frontend.request import Chat
from server.frontend.text.rendering import render_chat, render_if_quick
from server.frontend.text.tokenizer import load_tokenizer
from tests.support.models import save_byte_tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": PARAMETERS}}]


def tokenizer_with(source, folder):
    save_byte_tokenizer(folder)
    (folder / "chat_template.jinja").write_text(source)
    return load_tokenizer(folder, folder, None)


def messages_of(roles, arguments='{"city": "Paris"}'):
    """Write a message for each letter: system, user, assistant, call, or tool result.

    A message's text is its letter and its index, between bars. A call has that text as its name.
    """
    names = {"s": "system", "u": "user", "a": "assistant", "c": "assistant", "t": "tool"}
    messages = []
    for index, letter in enumerate(roles):
        message = {"role": names[letter], "content": f"|{letter}{index}|"}
        if letter in "ac":
            message["reasoning_content"] = f"thought{index}"
        if letter == "c":
            function = {"name": message["content"], "arguments": arguments}
            call = {"id": "call00001", "type": "function", "function": function}
            message |= {"content": "", "tool_calls": [call]}
        if letter == "t":
            message["tool_call_id"] = "call00001"
        messages.append(message)
    return messages


def prompt_of(tokenizer, messages, **options):
    """Render a chat as the frontend does, which tries the quick way first."""
    chat = Chat(messages, **options)
    quick = None if chat.involves_tools else render_if_quick(tokenizer, chat)
    return (quick or render_chat(tokenizer, chat)).text
