"""The README's chart."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

SHOWN = {
    ("transformers", "tensor parallel"): "transformers Llama, tensor parallel",
    ("transformers", "FSDP2"): "transformers Llama, FSDP2",
    ("torchtitan", "FSDP2 with tensor parallel"): "torchtitan, FSDP2 with tensor parallel",
    ("torchtitan", "the same, selective checkpointing"): "the same, selective checkpointing",
}


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    times = {(row["suite"], row["case"]): row["microseconds"] for row in rows}
    figure = Figure(figsize=(7.5, 2.6), layout="constrained")
    axes = figure.subplots()
    for shift, variant, label, colour in (
        (-0.2, "stock", "stock torch", "#9aa5b1"),
        (0.2, "ours", "with these packages", "#d9480f"),
    ):
        ratios = [times[case][variant] / times[case]["plain"] for case in SHOWN]
        bars = axes.barh([place + shift for place in range(len(SHOWN))], ratios, 0.38, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_yticks(range(len(SHOWN)), list(SHOWN.values()))
    axes.invert_yaxis()
    axes.set_xlabel("a training step, as a multiple of the unsharded model's (lower is better)")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=2)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
    path.write_text(" ".join(path.read_text().split()) + "\n")
