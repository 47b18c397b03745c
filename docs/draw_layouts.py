"""Redraws layouts.svg from the library's own arithmetic: python docs/draw_layouts.py"""

from __future__ import annotations

from pathlib import Path

from fusedtp._core.sharding import Axes, Topology

COLOURS = ["#8dd3c7", "#ffe9a0", "#bebada", "#fb9f94", "#80b1d3", "#fdb462", "#b3de69", "#fccde5"]
SIDE, GAP, LEFT, TOP = 128, 36, 120, 56
COLUMNS = [
    ("outer", "tokens x hidden"),
    ("column weight", "out x in"),
    ("inner", "tokens x features"),
    ("row weight", "out x in"),
]
# Tokens are drawn sample after sample, two samples in all, so a split of the sequence repeats in each.
SUMMA: list[tuple[Axes, Axes, Axes]] = [(("depth", "row"), (), ("col",)), (("col",), (), ("row",))] * 2
CUBE: list[tuple[Axes, Axes, Axes]] = [
    (("x",), ("y",), ("z",)),
    (("y",), (), ("z", "x")),
    (("x", "z"), (), ("y",)),
    (("z",), (), ("y", "x")),
]
SCHEMES = [
    ("1d, 2 ranks", Topology(("y",), (2,)), CUBE),
    ("2d, 2 x 2", Topology(("row", "col"), (2, 2)), SUMMA),
    ("2.5d, 2 x 2 x 2", Topology(("depth", "row", "col"), (2, 2, 2)), SUMMA),
    ("3d, 2 x 2 x 2", Topology(("x", "y", "z"), (2, 2, 2)), CUBE),
]


def text(x: float, y: float, words: str) -> str:
    return f'<text x="{x}" y="{y + 4}">{words}</text>'


def panel(left: int, top: int, topology: Topology, batch: Axes, sequence: Axes, features: Axes) -> list[str]:
    owners: dict[tuple[int, int, int, int], list[int]] = {}
    for rank in range(topology.size(*topology.names)):
        (y, height), (x, width) = topology.spans(batch, SIDE, rank)[0], topology.spans(features, SIDE, rank)[0]
        sample = SIDE // 2 if topology.live(*sequence) else height
        offset, length = topology.spans(sequence, sample, rank)[0]
        for start in range(y, y + height, sample):
            owners.setdefault((left + x, top + start + offset, width, length), []).append(rank)
    shapes = []
    for (x, y, width, height), ranks in owners.items():
        shapes.append(
            f'<rect x="{x}" y="{y}" width="{width}" height="{height}" fill="{COLOURS[ranks[0]]}" stroke="#444"/>'
        )
        shapes.append(text(x + width / 2, y + height / 2, ", ".join(map(str, ranks))))
    return shapes


def main() -> None:
    step = SIDE + GAP
    parts = [f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {LEFT + 4 * step} {TOP + 4 * step}"']
    parts += [
        'font-family="sans-serif" font-size="13" text-anchor="middle">',
        '<rect width="100%" height="100%" fill="#fff"/>',
    ]
    for column, lines in enumerate(COLUMNS):
        parts += [text(LEFT + column * step + SIDE / 2, 18 + 18 * index, line) for index, line in enumerate(lines)]
    for row, (name, topology, shardings) in enumerate(SCHEMES):
        parts.append(text(LEFT / 2, TOP + row * step + SIDE / 2, name))
        for column, sharding in enumerate(shardings):
            parts += panel(LEFT + column * step, TOP + row * step, topology, *sharding)
    Path(__file__).with_name("layouts.svg").write_text("\n".join([*parts, "</svg>\n"]))


if __name__ == "__main__":
    main()
