"""What agents send, and the errors that they match, on every protocol."""

import pytest

from server.frontend import limits
from tests.support.scripted import CONTEXT_LENGTH, error_of

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
USER = {"role": "user", "content": "Hi"}
BILLING = "x-anthropic-billing-header: cc_version=2.1.7.a1b; cc_entrypoint=sdk-cli; cch=0f3;"


def blocks(*texts):
    return [{"type": "text", "text": text} for text in texts]


def prompt_of(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return server.tokenizer.decode(list(server.engine.submitted[-1].prompt))


@pytest.mark.parametrize(
    ("texts", "kept"),
    [
        ([BILLING, "Rules."], ["Rules."]),
        (["Rules.", BILLING], ["Rules."]),
        ([f"{BILLING}\n\nRules."], ["Rules."]),
        ([f"{BILLING}Rules."], ["Rules."]),
        (["x-anthropic-billing-header: another form\nRules."], ["Rules."]),
        ([BILLING], []),
    ],
)
def test_the_billing_line_is_not_in_the_prompt(server, texts, kept):
    system = [{"role": "system", "content": text} for text in kept]
    expected = prompt_of(server, CHAT, messages=[*system, USER])
    body = {"system": blocks(*texts), "messages": [USER]}
    assert prompt_of(server, MESSAGES, **body) == expected
    count = server.http.post(f"{MESSAGES}/count_tokens", json=body).json()["input_tokens"]
    assert count == len(server.engine.submitted[-1].prompt)
    proxied = {"role": "system", "content": blocks(*texts)}
    assert prompt_of(server, CHAT, messages=[proxied, USER]) == expected
    items = [{"role": "developer", "content": text} for text in texts]
    assert prompt_of(server, RESPONSES, input=[*items, USER]) == expected


def test_a_quoted_billing_line_is_kept(server):
    system = {"role": "system", "content": f"Explain {BILLING}"}
    messages = [system, {"role": "user", "content": BILLING}]
    assert prompt_of(server, CHAT, messages=messages).count(BILLING) == 2


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("length", [CONTEXT_LENGTH, 2**17, limits.TEXT_BYTES + 1])
def test_an_overflow_has_the_phrases_that_clients_match(server, length, stream):
    text = "a" * length
    messages = {"messages": [{"role": "user", "content": text}]}
    bodies = {CHAT: messages, MESSAGES: messages, RESPONSES: {"input": text}}
    bodies |= {"/v1/completions": {"prompt": text}, "/generate": {"text": text}}
    for path, body in bodies.items():
        response = server.http.post(path, json=body | {"stream": stream})
        message = response.json()["error"]["message"]
        assert response.status_code == 400
        assert "prompt is too long" in message
        assert f"This model's maximum context length is {CONTEXT_LENGTH} tokens" in message


def test_an_overflow_gives_the_numbers_that_claude_code_parses(server):
    message = error_of(server.generate(input_ids=[1] * CONTEXT_LENGTH), 400)["message"]
    assert f"too long: {CONTEXT_LENGTH} tokens > {CONTEXT_LENGTH - 1} maximum" in message


def test_a_text_document_reaches_the_model(server):
    source = {"type": "text", "media_type": "text/plain", "data": "Bees."}
    plain = {"type": "document", "source": source, "title": "Hive", "context": "A note"}
    parts = {"type": "document", "source": {"type": "content", "content": blocks("One.", "Two.")}}
    result = {"type": "tool_result", "tool_use_id": "1", "content": [parts]}
    messages = [
        {"role": "user", "content": [plain, *blocks("Why?")]},
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "f", "input": {}}],
        },
        {"role": "user", "content": [result]},
    ]
    prompt = prompt_of(server, MESSAGES, messages=messages)
    assert "<title>Hive</title>\n<context>A note</context>\nBees.\n</document>\nWhy?" in prompt
    assert "<document>\nOne.\nTwo.\n</document>" in prompt


def test_a_pdf_is_refused(server):
    source = {"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="}
    messages = [{"role": "user", "content": [{"type": "document", "source": source}]}]
    response = server.http.post(MESSAGES, json={"messages": messages})
    assert response.status_code == 400
    assert "content[0].source: This server supports only text" in response.text


def test_a_refusal_can_be_sent_back(server):
    refusal = {"role": "assistant", "content": [{"type": "refusal", "refusal": "I cannot."}]}
    assert "I cannot." in prompt_of(server, CHAT, messages=[USER, refusal, USER])


@pytest.mark.parametrize(
    ("keys", "param"),
    [
        ({"moderation": {"model": "any"}}, "moderation"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice"),
        ({"structured_outputs": {"regex": "a"}, "regex": "a"}, "regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice"),
        ({"structured_outputs": {"schema": {}}}, "structured_outputs.schema"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
    ],
)
def test_a_key_that_cannot_be_honored_is_refused(server, keys, param):
    response = server.http.post(CHAT, json={"messages": [USER]} | keys)
    assert error_of(response, 400)["param"] == param
