"""No template can hold the server's process for long, or take much of its memory."""

import gc
import signal
import subprocess
import time

import pytest

from server.errors import LaunchError
from server.frontend import limits
from server.frontend.errors import TextError
from server.frontend.text import template_process
from server.frontend.text.chat_template import _METERED_S, ChatTemplate
from server.frontend.text.template_environment import ChatEnvironment
from server.frontend.text.template_meter import MeteredTemplate, OverBudgetError

CHAT = [{"role": "user", "content": "Hi"}]
LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set ns = namespace(x=SEED) %}{% for _ in range(99) %}{% set ns.x = STEP %}{% endfor %}"
)


@pytest.mark.parametrize(
    "source",
    [
        LOOPS.replace("BODY", ""),
        LOOPS.replace("BODY", "text " * 5000),
        "{% for a in range(99999) %}{% for b in range(99999) if false %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{{ n and f(n - 1) and f(n - 1) }}{% endmacro %}{{ f(99) }}",
        "{% macro f(n) %}{{ f(n, varargs, varargs) }}{% endmacro %}{{ f(0) }}",
        "{% for a in range(9) recursive %}{{ loop(range(9)) }}{% endfor %}",
        *(
            DOUBLING.replace("SEED", seed).replace("STEP", step)
            for seed, step in [
                ("'a'", "ns.x ~ ns.x"),
                ("'a'", "ns.x + ns.x"),
                ("'a'", "[ns.x, ns.x]"),
                ("'a'", "(ns.x, ns.x)"),
                ("'a'", "{1: ns.x, 2: ns.x}"),
                ("'a'", "dict(a=ns.x, b=ns.x)"),
                ("'aa'", "ns.x.replace('a', ns.x)"),
                ("'aaa'", "ns.x | join(ns.x)"),
                ("'\"'", "ns.x | tojson"),
                ("9", "ns.x * ns.x"),
            ]
        ),
        *(
            "{{ " + expression + " }}"
            for expression in [
                "9 ** (9 ** 9)",
                "'a' * 99999999999",
                "[1] * 99999999999",
                "'%99999999999d' % 1",
                "'%99999999999d' is odd",
                "['%99999999999d'] | select('even') | list",
                "'{:99999999999}'.format(1)",
                "'a'.ljust(99999999999)",
                "'a' | center(99999999999)",
                "['a'] | map('center', 99999999999) | list",
                "'a\nb' | indent(99999999999)",
                "[[1]] | tojson(indent=99999999999)",
                "[1] | batch(99999999999, 0) | list",
                "1 | round(999999999, 'ceil')",
                "lipsum(99999999999)",
                "('a' * 99999).strip('b' * 99999 + 'a')",
            ]
        ),
    ],
    ids=lambda source: source[-60:],
)
def test_the_meter_stops_what_would_run_away(source):
    with pytest.raises(OverBudgetError):
        MeteredTemplate(source).render({}, size=2**20, seconds=0.02)


@pytest.mark.parametrize(
    ("source", "words"),
    [
        ("{{ 9 ** (9 ** 9) }}", "longer than the limit of 2 s"),
        ("{{ 'a' * 2 ** 32 }}", "needs more than the limit"),
        ("{{ 'a' * 2 ** 25 }}", "writes more than the limit"),
    ],
)
def test_the_trial_at_the_start_has_the_limits_too(source, words, monkeypatch):
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 2 if "2 s" in words else 60)
    with pytest.raises(LaunchError, match=f"{words}.*--chat-template"):
        ChatTemplate(source, "test", {})


def test_what_the_meter_does_not_know_still_renders_and_may_refuse():
    source = "{{ '{:>4}é'.format(messages[0].content) }}{{ raise_exception('No') if no else '' }}"
    template = ChatTemplate(source, "test", {})
    assert template.render_if_quick(CHAT, True, {}) is None
    assert template.render(CHAT, True, {}) == "  Hié"
    with pytest.raises(TextError, match=r"messages: No$"):
        template.render(CHAT, True, {"no": True})


def test_what_templates_commonly_use_needs_no_child_and_renders_the_same(monkeypatch):
    source = """
        {%- macro show(value, depth=1) %}{{ '  ' * depth ~ value | tojson(indent=2) }}{% endmacro %}
        {%- set ns = namespace(seen=[], text='') %}
        {%- for message in messages | selectattr('role', 'in', ['user']) if message.content %}
            {%- set ns.seen = ns.seen + [message.get('name', 'anon') | upper] %}
            {%- set ns.text = ns.text + message.content.split('i')[0].strip() | trim %}
            {%- if loop.index0 % 2 == 0 and loop.index is odd %}{{ show(message) }}{% endif %}
            {%- for key, value in message.items() | list + message | items | list %}
                {{- key }}
            {%- endfor %}
            {%- set block %}{{ loop.length }}{{ missing }}{{ 0.5 }}{% endset %}
            {{- block | string | safe }}
        {%- endfor %}
        {{- ns.seen | join(', ') }}{{ ns.text[::-1] }}{{ messages | map(attribute='role') | list }}
    """
    chat = CHAT * 200
    expected = ChatEnvironment().from_string(source).render(messages=chat)
    monkeypatch.setattr(template_process, "render", None)
    template = ChatTemplate(source, "test", {})
    assert template.render(chat, True, {}) == expected


class Pause:
    """Reading `pause.now` in a template calls `action` in the middle of the render."""

    def __init__(self, action):
        self.action = action

    @property
    def now(self):
        self.action()
        return ""


def use_up_the_time_budget():
    deadline = time.thread_time() + 1.1 * _METERED_S
    while time.thread_time() < deadline:
        pass


def collect_slowly():
    gc.collect()
    use_up_the_time_budget()


@pytest.mark.parametrize(
    ("action", "count", "renderer"),
    [
        (lambda: time.sleep(2 * _METERED_S), 1, "here"),
        (use_up_the_time_budget, 1, "child"),
        (collect_slowly, 1, "here"),
        (collect_slowly, 2, "child"),
    ],
    ids=["waiting", "working", "one collection", "two collections"],
)
def test_the_time_budget_counts_the_templates_own_cpu_time(action, count, renderer, monkeypatch):
    template = ChatTemplate("{{ pause.now if pause else '' }}" * count + "here", "test", {})
    monkeypatch.setattr(template_process, "render", lambda *_: "child")
    gc.collect()  # so that no other full collection is due during the render
    assert template.render(CHAT, True, {"pause": Pause(action)}) == renderer


def test_a_stopped_template_process_is_killed(monkeypatch):
    children = []

    class Stopped(subprocess.Popen):
        def __init__(self, *args, **options):
            super().__init__(*args, **options)
            self.send_signal(signal.SIGSTOP)
            children.append(self)

    monkeypatch.setattr(subprocess, "Popen", Stopped)
    monkeypatch.setattr(limits, "TEMPLATE_SECONDS", 0.1)
    with pytest.raises(RuntimeError, match="ran for longer"):
        template_process.render("{{ text }}", {"text": "more than a pipe holds" * 10**4})
    assert children[0].returncode == -signal.SIGKILL
