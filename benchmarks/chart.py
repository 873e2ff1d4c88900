"""The README's chart: how many times faster than stock a training step is."""

from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

SHOWN = {
    ("transformers", "tensor parallel"): "transformers Llama, tensor parallel",
    ("transformers", "FSDP2"): "transformers Llama, FSDP2",
    ("torchtitan", "FSDP2"): "torchtitan Llama, FSDP2",
    ("torchtitan", "FSDP2 with tensor parallel"): "torchtitan Llama, FSDP2 with tensor parallel",
    ("torchtitan", "the same, activation checkpointing"): "the same, activation checkpointing",
    ("torchtitan", "MoE, tensor and expert parallel"): "torchtitan MoE, tensor and expert parallel",
    ("steps", "tensor parallel, width 64"): "our Llama, tensor parallel",
    ("steps on gloo", "tensor parallel, width 64"): "the same, on two real ranks",
    ("steps on gloo", "the same, merged collectives"): "and with merge_collectives",
}
GROUPS = (
    (False, "collectives take no time", "#d9480f"),
    (True, "real ranks, on gloo", "#1c7ed6"),
)


def draw(rows: list[dict[str, Any]], path: Path) -> None:
    times = {(row["suite"], row["case"]): row["microseconds"] for row in rows}
    figure = Figure(figsize=(7.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for is_real, label, colour in GROUPS:
        cases = [case for case in SHOWN if case[0].endswith(" on gloo") == is_real]
        ratios = [times[case]["stock"] / times[case]["ours"] for case in cases]
        bars = axes.barh([SHOWN[case] for case in cases], ratios, 0.6, label=label, color=colour)
        axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.axvline(1, color="#495057", linestyle="--", linewidth=1, label="stock torch")
    axes.invert_yaxis()
    axes.set_xlabel("a training step, times faster than stock")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, loc="outside upper right", ncols=3)
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "chart"}):
        figure.savefig(path, metadata={"Date": None})
    path.write_text(" ".join(path.read_text().split()) + "\n")
