"""Draw the figures that `benchmarks.peer --json` gathered."""

import argparse
import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.peer import OURS, advantage, fastest_peer

PANELS = {"tok/s": "Output rate", "first token": "Speed to the first token"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path)
    parser.add_argument("picture", type=Path)
    given = parser.parse_args()
    files = json.loads(given.figures.read_text())
    picture = Figure(figsize=(11, 5), layout="constrained")
    for axes, (kind, title) in zip(
        picture.subplots(1, 2, sharex=True), PANELS.items(), strict=True
    ):
        bars = [
            (
                f"{file}  {name.split(', ')[-1].removeprefix('tok/s ')}",
                name,
                (runs[OURS], runs[fastest_peer(name, runs)]),
                f"C{colour}",
            )
            for colour, (file, figures) in enumerate(files.items())
            for name, runs in figures.items()
            if name.startswith(kind)
        ]
        for label, name, (ours, theirs), colour in bars:
            ratio = advantage(name, ours, theirs)
            turns = [advantage(name, [a], [b]) for a, b in zip(ours, theirs, strict=False)]
            axes.barh(label, ratio, color=colour, alpha=0.6)
            axes.plot(turns, [label] * len(turns), "k.", markersize=4)
            axes.text(0.04, label, f"{ratio:.2f}×", va="center")
        axes.axvline(1, color="black", linewidth=1)
        axes.invert_yaxis()
        axes.set(title=title, xlabel="times the fastest peer's (dots are pairs of runs)")
        axes.spines[["top", "right"]].set_visible(False)
    picture.savefig(given.picture, dpi=100)


if __name__ == "__main__":
    main()
