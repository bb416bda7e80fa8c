#!/usr/bin/env python3
"""Draws docs/speed.svg from the tables of workloads in docs/performance.md."""

import re
from pathlib import Path

DOCS = Path(__file__).parent.parent / "docs"
LEFT, UNIT, ROW = 260, 56, 24
COLOURS = {"H100": "#2b7a4b", "H200": "#2b7a4b", "CPU": "#3a6ea5"}


def ratios() -> list[tuple[str, str, float]]:
    text = (DOCS / "performance.md").read_text(encoding="utf-8")
    first_table, _, rest = text.partition("### Tensor cores")
    usual = re.findall(r"^\| (\w+) \| `([\w-]+)` \|(?:[^|]*\|){3} ([\d.]+) \|", first_table, re.M)
    narrow = re.findall(r"^\| `([\w-]+)` \|(?:[^|\n]*\|){2} ([\d.]+) \| \d+%", rest, re.M)
    rows = [("H200", f"{name} in 16 bits", ratio) for name, ratio in narrow] + usual
    return [(device, name, float(ratio)) for device, name, ratio in rows]


def main() -> None:
    rows = ratios()
    bottom = 36 + ROW * len(rows)
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="680" height="{bottom + 24}" '
        'font-family="sans-serif" font-size="13">',
        '<rect width="100%" height="100%" fill="white"/>',
        '<text x="10" y="20" font-weight="bold">Speed over the fastest peer</text>',
    ]
    for i, (device, name, ratio) in enumerate(rows):
        y, width = 34 + ROW * i, round(ratio * UNIT)
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{name}, {device}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{width}" height="18" fill="{COLOURS[device]}"/>',
            f'<text x="{LEFT + width + 6}" y="{y + 14}">{ratio:.1f}×</text>',
        ]
    parts += [
        f'<path d="M{LEFT + UNIT} 30V{bottom}" stroke="black" stroke-dasharray="3"/>',
        f'<text x="{LEFT + UNIT}" y="{bottom + 15}" text-anchor="middle">the peer</text>',
        "</svg>\n",
    ]
    (DOCS / "speed.svg").write_text("\n".join(parts), encoding="utf-8")


if __name__ == "__main__":
    main()
