"""Templates give the ids that they give under transformers."""

import pytest
from transformers import AutoTokenizer

from server.frontend.errors import TextError
from server.frontend.text import template_process
from server.frontend.text.chat_template import ChatTemplate
from server.frontend.text.tokenizer import load_tokenizer

CHAT = [
    {"role": "system", "content": ' Be <brief> & "kind". '},
    {"role": "user", "content": "Héllo {{ 7 * 7 }} {% if %} 🙂"},
    {"role": "assistant", "content": "<think>\nhm\n</think>\n\nHi"},
    {"role": "user", "content": "Again\r\n"},
]

LIKE_LLAMA = """\
{{- bos_token }}
{%- if not date_string is defined %}
    {%- set date_string = strftime_now("%Y") if strftime_now is defined else "never" %}
{%- endif %}
{%- if tools is not none %}{{ raise_exception("No tools") }}{% endif %}
{%- if messages[0]['role'] == 'system' %}
    {{- messages[0]['content'] | trim }} {{ date_string }}
    {%- set messages = messages[1:] %}
{%- endif %}
{% for message in messages %}
    {{ {"z": message.content, "a": [1, none]} | tojson }}{{ message | tojson(indent=4) }}
    {{- eos_token }}
{% endfor %}
"""

LIKE_QWEN = """\
{%- set ns = namespace(last_query=0) %}
{%- for message in messages[::-1] %}
    {%- if message.role != "user" %}{% continue %}{% endif %}
    {%- set ns.last_query = messages | length - 1 - loop.index0 %}
    {%- break %}
{%- endfor %}
{%- for message in messages %}
    {%- if message.role == "assistant" and loop.index0 < ns.last_query %}
        {% generation %}
        {{- message.content.split('</think>')[-1].lstrip('\\n') }}
        {% endgeneration %}
    {%- elif message.content is string and not message.tool_calls %}
        {{- '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' }}
    {%- if enable_thinking is defined and enable_thinking is false %}
        {{- '<think>\\n\\n</think>\\n\\n' }}
    {%- endif %}
{%- endif %}
"""


@pytest.fixture(scope="module")
def reference(smollm2_folder):
    return AutoTokenizer.from_pretrained(smollm2_folder)


@pytest.mark.parametrize("source", [None, LIKE_LLAMA, LIKE_QWEN], ids=["own", "llama", "qwen"])
def test_same_ids_as_transformers(smollm2_folder, reference, tmp_path, source, monkeypatch):
    monkeypatch.setattr(template_process, "render", None)  # These must need no child process.
    path = tmp_path / "template.jinja"
    path.write_text(source or "")
    tokenizer = load_tokenizer(smollm2_folder, smollm2_folder, source and str(path))
    for messages, prompt, variables in [
        (CHAT, True, {}),
        (CHAT[1:], True, {"enable_thinking": False}),
        (CHAT[:3], False, {"date_string": "today"}),
    ]:
        text = tokenizer.chat_template.render(
            messages, add_generation_prompt=prompt, variables=variables
        )
        expected = reference.apply_chat_template(
            messages, chat_template=source, add_generation_prompt=prompt, **variables
        )
        assert tokenizer.encode(text, add_special_tokens=False) == expected["input_ids"]


def test_a_template_may_refuse_a_chat_even_the_trial_one():
    source = "{% if messages[0].role != 'system' %}{{ raise_exception('System first') }}{% endif %}"
    template = ChatTemplate(source + "fine", "test", {})
    assert template.render(CHAT, add_generation_prompt=True, variables={}) == "fine"
    with pytest.raises(TextError, match="System first"):
        template.render(CHAT[1:], add_generation_prompt=True, variables={})


def test_a_variable_that_breaks_the_template_is_the_requests_fault():
    template = ChatTemplate("{{ 'Today: ' + date | default('') }}", "test", {})
    with pytest.raises(TextError, match="concatenate"):
        template.render(CHAT, add_generation_prompt=True, variables={"date": 5})
