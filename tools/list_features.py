"""Write docs/features.md from the declarations of dtensor-dispatch's features."""

import itertools
from pathlib import Path

from dtensor_dispatch._corrections import features as corrections
from dtensor_dispatch._corrections import table
from dtensor_dispatch._patching.feature import Feature
from dtensor_dispatch._torch_places import all_features

PAGE = Path(__file__).absolute().parents[1] / "docs" / "features.md"
INTRODUCTION = """\
# What we replace in torch

`python tools/list_features.py` writes this page from dtensor-dispatch's declarations.
[Architecture](architecture.md#features) says what happens when torch changes a function that a feature names.
[aot-glue](../packages/aot-glue/README.md#when-torch-changes) and
[compiled-autograd-tls](../packages/compiled-autograd-tls/README.md#when-torch-changes) have tables of their own.

A feature *replaces* a function if ours runs in its place, and *wraps* one if it passes each call on. It *mirrors* those
whose work it repeats, which are only counted here. `disable()` undoes all but our kernels and the hook in
`torch.library`, since the dispatch table cannot change under running threads. Those then pass each call on.
"""


def _names(places: tuple[str, ...]) -> str:
    return ", ".join(f"`{place.partition(':')[2]}`" for place in places)


def _cells(feature: Feature) -> list[str]:
    replaces = ". ".join(filter(None, [_names(feature.replaces), feature.also]))
    return [feature.name, replaces, _names(feature.wraps), str(len(set(feature.mirrors)) or "")]


def _correction_cells(correction: corrections.Correction) -> list[str]:
    patterns = [row.ops for row in (*table.ROWS, *table.FACTORY_ROWS) if row.kind and row.kind is correction.kind]
    ops = "any" if ".*" in patterns else ", ".join(f"`{pattern}`".replace("|", r"\|") for pattern in patterns)
    number = correction.upstream
    report = f"[{number}](https://github.com/pytorch/pytorch/issues/{number})" if number else ""
    return [*_cells(correction), "any" if "(?!" in ops else ops, "yes" if correction.check else "", report]


def _table(header: list[str], rows: list[list[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in itertools.chain([header, ["---"] * len(header)], rows))


def page() -> str:
    header = ["Feature", "Replaces", "Wraps", "Mirrors"]
    fast_paths = [_cells(feature) for feature in all_features() if feature not in corrections.FEATURES]
    corrected = list(map(_correction_cells, corrections.FEATURES))
    return "\n".join(
        [
            INTRODUCTION,
            "## Fast paths and options\n",
            _table(header, fast_paths),
            "## Repairs and corrections\n",
            _table([*header, "Reviews these ops", "Self-check", "Upstream"], corrected),
        ]
    )


if __name__ == "__main__":
    PAGE.write_text(page())
