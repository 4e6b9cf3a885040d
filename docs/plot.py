"""Draws speed.svg from the GPU tables of performance.md."""

import re
from pathlib import Path

import matplotlib.pyplot as plt

DOCS = Path(__file__).parent
SUITES = {
    "Kernels": ("#2b6cb0", "kernels: device time, against Inductor"),
    "Attention": ("#c05621", "attention: device time, against the better of Inductor and an expert's rewrite"),
    "Models": ("#2f855a", "models: wall time, against the best of eager and Inductor's two modes"),
}


def speedups(section: str) -> dict[str, float]:
    """From the section's first table."""
    page = (DOCS / "performance.md").read_text()
    table = re.search(r"(?:^\|.*\n)+", page.partition(f"\n## {section}\n")[2], re.MULTILINE)
    assert table is not None
    header, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in table[0].splitlines())
    return {row[0]: float(row[header.index("speed-up")]) for row in rows}


def main() -> None:
    plt.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "braze", "font.size": 8})
    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    for section, (colour, label) in SUITES.items():
        ratios = dict(sorted(speedups(section).items(), key=lambda item: -item[1]))
        axes.bar_label(axes.bar(list(ratios), list(ratios.values()), color=colour, label=label), fmt="%.2f", size=6.5)
    axes.axhline(1, color="black", linewidth=0.8)
    axes.set_ylabel("speed-up on an H200")
    axes.margins(x=0.01, y=0.15)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper right")
    plt.setp(axes.get_xticklabels(), rotation=50, ha="right", rotation_mode="anchor")
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
