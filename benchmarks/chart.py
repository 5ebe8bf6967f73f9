"""Draw the README's chart, docs/speed.svg, from the tables of docs/performance.md."""

import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).parent.parent / "docs"
# For each section of the page: its hardware, and the size of each workload that is drawn.
PANELS = {
    "H100": ("H100, bfloat16", {"tiny": "0.8M", "small": "11M", "gpt2": "124M"}),
    "CPU": ("two Zen 5 cores, float32", {"tiny": "0.8M", "small-4": "11M"}),
}
COLORS = {
    "minitorch_ut": "#d9480f",
    "torch.compile": "#1c4e80",
    "PyTorch eager": "#a5c8e4",
    "PyTorch, tuned": "#5b93c5",
    "JAX": "#495057",
    "JAX, tuned": "#adb5bd",
}


def times_ours(section: str) -> dict[str, dict[str, float]]:
    """The section's first table, by workload and contestant."""
    page = (DOCS / "performance.md").read_text("utf-8")
    rows = re.search(rf"^## {section}$.*?^\| ---.*?\n(.*?)\n\n", page, re.DOTALL | re.MULTILINE)[1]
    table = {}
    for row in rows.splitlines():
        workload, name, _, ratio = (cell.strip(" *") for cell in row.split("|")[1:5])
        if workload:
            table[workload] = contestants = {}
        contestants[name] = float(ratio or 1)
    return table


def main() -> None:
    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "speed"})
    figure, panels = pyplot.subplots(1, len(PANELS), figsize=(9, 3), layout="constrained")
    legend = {}
    for panel, (section, (hardware, sizes)) in zip(panels, PANELS.items(), strict=True):
        table = times_ours(section)
        for group, workload in enumerate(sizes):
            names = [name for name in COLORS if name in table[workload]]
            width = 0.85 / len(names)
            for place, name in enumerate(names):
                x = group + (place - (len(names) - 1) / 2) * width
                legend[name] = panel.bar(x, 1 / table[workload][name], width, color=COLORS[name])
                panel.bar_label(legend[name], fmt="%.2f", fontsize=8)
        panel.set_xticks(range(len(sizes)), [f"{size} parameters" for size in sizes.values()])
        panel.set(title=hardware, yticks=[], ylim=(0, 1.1))
        panel.spines[["top", "left", "right"]].set_visible(False)
    panels[0].set_ylabel("steps a second, over ours")
    handles = [legend[name] for name in COLORS]
    figure.legend(handles, COLORS, loc="outside lower center", ncols=len(COLORS), frameon=False)
    figure.savefig(DOCS / "speed.svg", metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()
