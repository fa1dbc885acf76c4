#!/usr/bin/env python3
"""Draw docs/speed.svg from the rows of docs/benchmarks.md that have llama.cpp's decode rate."""

import tomllib
from html import escape
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WIDTH, LABELS, BAR, ROW, TOP = 720, 230, 15, 44, 48
OURS, THEIRS = "#1f6feb", "#9aa4b2"


def tables(page: str, first: str) -> list[dict[str, str]]:
    """The rows of each table whose first column has this name. Of two columns with one name, the left counts."""
    rows = []
    for block in page.split("\n\n"):
        if block.startswith(f"| {first} |"):
            names, _, *lines = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in block.splitlines())
            rows += [dict(zip(reversed(names), reversed(cells), strict=True)) for cells in lines]
    return rows


def text(x: float, y: float, words: str, more: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}"{more}>{escape(words)}</text>'


def bar(x: float, y: int, width: float, colour: str, words: str) -> str:
    shape = f'<rect x="{x}" y="{y}" width="{width:.0f}" height="{BAR}" rx="2" fill="{colour}"/>'
    return shape + text(x + width + 6, y + 12, words)


def main() -> None:
    page = (ROOT / "docs/benchmarks.md").read_text()
    workloads = tomllib.loads((ROOT / "bench/workloads.toml").read_text())
    models = {row["Model"]: f"{row['Shape']}, {row['Type']}" for row in tables(page, "Model") if "Shape" in row}
    rows = [row for row in tables(page, "Workload") if row.get("llama.cpp")]
    parts = [
        text(12, 26, "Tokens a second in decode", ' font-weight="bold"'),
        bar(LABELS, 14, BAR, OURS, "outcore"),
        bar(LABELS + 90, 14, BAR, THEIRS, "llama.cpp"),
        text(WIDTH - 12, 26, "Each pair has its own scale", ' text-anchor="end" fill="#59636e"'),
    ]
    for index, row in enumerate(rows):
        work, y = workloads[row["Workload"]], TOP + index * ROW
        place = "all in VRAM" if row["Workload"].endswith("-resident") else f"in {work['vram_gib']} GiB of VRAM"
        context = f"{(work['steps'].get('depth', 0) + work['steps']['pp']) // 1024}K of context"
        parts += [text(12, y + 12, models[work["model"]]), text(12, y + 29, f"{place}, {context}", ' fill="#59636e"')]
        rates = {OURS: row["Decode"], THEIRS: row["llama.cpp"]}
        scale = (WIDTH - LABELS - 56) / max(map(float, rates.values()))
        for line, (colour, rate) in enumerate(rates.items()):
            parts.append(bar(LABELS, y + line * (BAR + 2), float(rate) * scale, colour, rate))
    size = f'width="{WIDTH}" height="{TOP + len(rows) * ROW}"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1f2328">'
    lines = [start, f'<rect {size} rx="6" fill="#fff"/>', *parts, "</svg>", ""]
    (ROOT / "docs/speed.svg").write_text("\n".join(lines))


if __name__ == "__main__":
    main()
