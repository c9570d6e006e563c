"""The settings reference is made from the settings. Run this module to write it again."""

from pathlib import Path

from launcher.settings.groups import GROUPS, members
from launcher.settings.option import expected
from launcher.settings.usage import flags_of

PAGE = Path(__file__).parents[2] / "docs/reference/settings.md"
MARK = "<!-- From here on, written by: python -m tests.settings.test_reference -->\n"


def current_page():
    text = PAGE.read_text().partition(MARK)[0] + MARK
    for title, group in GROUPS.items():
        text += f"\n## {title}\n\n| Flag | Value | Default | |\n|---|---|---|---|\n"
        for setting in members(group):
            option = setting.metadata["option"]
            flags = ", ".join(f"`{each}`" for each in flags_of(setting.name))
            value = expected(option).removeprefix("one of ").removesuffix(" that is not empty")
            default = f"`{setting.default}`" if setting.default else ""
            value = "" if option.kind is bool else value + ", or several" * option.many
            text += f"| {flags} | {value} | {default} | {option.help} |\n"
    return text


def test_the_reference_is_current():
    assert PAGE.read_text() == current_page()


if __name__ == "__main__":
    PAGE.write_text(current_page())
