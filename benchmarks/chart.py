"""Draws the results of `benchmarks.startup`: a timeline for each mode, and a bar for each peer.

python -m benchmarks.chart RESULTS.json OUT.svg [MODEL]
"""

import json
import sys
from html import escape
from pathlib import Path

WIDTH, LEFT, RIGHT, LANE = 860, 150, 70, 15
COLOURS = {
    "import": "#5b7fbd",
    "prefetch": "#3f9e77",
    "commit": "#d9893b",
    "verify": "#9a66b8",
    "HTTP and tokenizer": "#9aa3ad",
    "first token": "#c9504d",
}
# The phases that take long enough to see, as (lane, colour).
PHASES = {
    "import": (0, "import"),
    "commit": (0, "commit"),
    "verify": (0, "verify"),
    "prefetch": (1, "prefetch"),
    "probes": (2, "HTTP and tokenizer"),
    "api": (2, "HTTP and tokenizer"),
    "tokenizer": (2, "HTTP and tokenizer"),
}
PEERS = {
    "read": "the bare read",
    "llama.cpp": "llama.cpp (GGUF)",
    "llama.cpp-tuned": "llama.cpp, tuned",
    "transformers": "transformers serve",
}


def draw(model, results, machine, programs_evicted):
    scale = (WIDTH - LEFT - RIGHT) / max(result["seconds"] for result in results.values())
    parts = []

    def text(x, y, words, more=""):
        parts.append(f'<text x="{x:.0f}" y="{y}" {more}>{escape(words)}</text>')

    def bar(x, y, width, colour):
        parts.append(
            f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{LANE - 3}" rx="2" '
            f'fill="{colour}"/>'
        )

    def row(y, label, seconds):
        text(LEFT - 12, y + 11, label, 'text-anchor="end"')
        text(LEFT + seconds * scale + 8, y + 11, f"{seconds:.2f} s", 'font-weight="600"')

    evicted = "weights and programs" if programs_evicted else "weights"
    title = f"Exec to first token: {model}, {evicted} evicted from the page cache"
    text(20, 28, title, 'font-size="16" font-weight="600"')
    text(20, 47, f"Medians of interleaved runs. {machine}", 'fill="#59636e"')
    x = LEFT
    for name, colour in COLOURS.items():
        bar(x, 62, LANE - 3, colour)
        text(x + LANE + 2, 73, name)
        x += 45 + 7 * len(name)
    y = 95
    for name, result in results.items():
        if "phases" not in result:
            continue
        row(y, f"{result['mode']} (default)" if name == "default" else name, result["seconds"])
        spans = {p["name"]: (p["start_s"], p["end_s"]) for p in result["phases"] if p["end_s"]}
        for phase, (lane, colour) in PHASES.items():
            if phase in spans:
                start, end = spans[phase]
                bar(LEFT + start * scale, y + lane * LANE, (end - start) * scale, COLOURS[colour])
        ready = spans["verify"][1]
        bar(LEFT + ready * scale, y, (result["seconds"] - ready) * scale, COLOURS["first token"])
        y += 3 * LANE + 12
    for name, label in PEERS.items():
        if name in results:
            row(y + 6, label, results[name]["seconds"])
            bar(LEFT, y + 6, results[name]["seconds"] * scale, "#4d5560")
            y += LANE + 10
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y + 16}" fill="#1f2328" '
        f'font-family="system-ui, sans-serif" font-size="13" role="img"><title>{escape(title)}'
        '</title>\n<rect width="100%" height="100%" rx="8" fill="#fff"/>\n'
        + "\n".join(parts)
        + "\n</svg>\n"
    )


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    chosen = sys.argv[3] if len(sys.argv) > 3 else list(saved["models"])[-1]
    chart = draw(chosen, saved["models"][chosen], saved["machine"], saved["programs_evicted"])
    Path(sys.argv[2]).write_text(chart)
