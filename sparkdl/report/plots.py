"""Curves, drawn by matplotlib."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

from sparkdl.extras import require_extra
from sparkdl.report.pages import Markup

TRAINING = "#2563c9"
VALIDATION = "#d9730d"

Points = list[tuple[int, float]]


def new_figure(panels: int, feature: str) -> tuple[Any, list[Any]]:
    """It belongs to no window, so it is safe in any thread and on a host with no screen."""
    base = require_extra("matplotlib.figure", "plots", feature).Figure

    class Figure(base):  # type: ignore[misc, valid-type]
        def _repr_html_(self) -> str:
            return as_image(self)

    columns = min(panels, 2)
    rows = -(-panels // columns)
    figure = Figure(figsize=(5.2 * columns, 3.1 * rows), layout="constrained")
    axes = [figure.add_subplot(rows, columns, number + 1) for number in range(panels)]
    for each in axes:
        each.spines[["top", "right"]].set_visible(False)
        each.grid(alpha=0.25)
    return figure, axes


def as_image(figure: Any) -> Markup:
    figure.savefig(buffer := io.BytesIO(), format="svg", metadata={"Date": None})
    data = base64.b64encode(buffer.getvalue()).decode()
    return Markup(
        '<img alt="Curves" style="height: auto; max-width: 100%" '
        f'src="data:image/svg+xml;base64,{data}">'
    )


def plot_history(rows: Sequence[Mapping[str, Any]]) -> Any:
    """Panels for the loss, each other value that is one number, the rate and the speed."""
    speed_title = "rows a second" if any("epoch" in row for row in rows) else "images a second"
    panels = _panels(rows, speed_title)
    figure, all_axes = new_figure(len(panels), "Plotting")
    for axes, (title, lines) in zip(all_axes, panels.items(), strict=True):
        for name, points in sorted(lines.items()):
            is_validation = name == "validation"
            axes.plot(
                [x for x, _ in points],
                [y for _, y in points],
                color=VALIDATION if is_validation else TRAINING,
                marker="o" if is_validation or len(points) < 3 else "",
                markersize=4,
                label=name,
            )
        shown_title = title if "training" in lines else f"validation {title}"
        axes.set_title(shown_title, loc="left", parse_math=False)
        if axes is not all_axes[0]:
            axes.sharex(all_axes[0])
        axes.set_xlabel("iteration")
        axes.locator_params("x", integer=True)
        if title == speed_title:
            axes.set_ylim(bottom=0)
        if len(lines) > 1:
            axes.legend(frameon=False)
    return figure


def _panels(rows: Sequence[Mapping[str, Any]], speed_title: str) -> dict[str, dict[str, Points]]:
    """By each panel's title, its lines "training" and "validation"."""
    panels: dict[str, dict[str, Points]] = {"loss": {}}

    def add(title: str, line: str, iteration: int, value: float) -> None:
        panels.setdefault(title, {}).setdefault(line, []).append((iteration, value))

    for row in rows:
        for name, values in (row["validation"] or {}).items():
            if len(values) == 1:
                add(name, "validation", row["iteration"], values[0])
        for name, value in row.get("logged", {}).items():
            add(name, "training", row["iteration"], value)
    for key, title in {
        "loss": "loss",
        "rate": "learning rate",
        "imagesPerSecond": speed_title,
    }.items():
        points = [(row["iteration"], row[key]) for row in rows if row[key] is not None]
        # A launched script reports neither a rate nor a speed.
        if points or key == "loss":
            panels.setdefault(title, {})["training"] = points
    return panels
