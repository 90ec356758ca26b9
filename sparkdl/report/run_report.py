"""One self-contained HTML page about a training run."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from sparkdl.errors import format_count
from sparkdl.report.history import History
from sparkdl.report.pages import Markup, document, escape, shortened, table
from sparkdl.report.plots import as_image, plot_history
from sparkdl.report.progress import format_scores
from sparkdl.report.timing import PHASES, advice

MOST_MISTAKES = 24
_MOST_CLASSES = 25
_MOST_CHARACTERS = 28
_COLOURS = dict(
    zip(PHASES, ("#9aa3b2", "#d9730d", "#2563c9", "#2f9e6b", "#a64bc4", "#c9ced8"), strict=True)
)
_STYLE = """
body { max-width: 1060px; margin: 24px auto; padding: 0 16px; }
h2 { margin-top: 32px; font-size: 18px; }
pre { background: #f4f6f9; padding: 12px; overflow-x: auto; }
.wide { overflow-x: auto; }
.bar { display: flex; width: 420px; max-width: 40vw; height: 16px; }
.key { display: inline-block; width: 11px; height: 11px; margin: 0 4px 0 14px; }
.sparkdl .matrix td { text-align: center; min-width: 26px; padding: 5px; border: 1px solid #fff; }
.sparkdl .matrix th { border: 0; font-weight: 500; vertical-align: bottom; }
.matrix .up { writing-mode: vertical-rl; transform: rotate(180deg); margin: auto; }
.cards { display: grid; grid-template-columns: repeat(auto-fill, minmax(160px, 1fr)); gap: 14px; }
figure { margin: 0; overflow-wrap: anywhere; font-size: 13px; }
small { color: #5b6575; }
"""


class Mistake(NamedTuple):
    confidence: float
    id: str
    label: int
    guess: int
    picture: str


@dataclass(frozen=True)
class Review:
    """Those of several partitions add up."""

    #: The records of each label and guess.
    confusion: Counter[tuple[int, int]] = field(default_factory=Counter)
    mistakes: Sequence[Mistake] = ()

    def __add__(self, other: "Review") -> "Review":
        worst = sorted([*self.mistakes, *other.mistakes], reverse=True)[:MOST_MISTAKES]
        return Review(self.confusion + other.confusion, worst)


def render_report(
    title: str,
    plan: str,
    history: History,
    settings: Mapping[str, str],
    review: Review | None,
    classes: Sequence[str],
) -> bytes:
    summary = plan
    validated = [row for row in history if row["validation"]]
    if row := history.best or (validated[-1] if validated else None):
        scores = format_scores(row["validation"])
        summary += f"\n  validation:   {scores}, at iteration {row['iteration']:,}"
    if history.best:
        summary += ", whose model was kept"
    parts = [
        f"<h1>{escape(title)}</h1><pre>{escape(summary)}</pre>",
        "<h2>Curves</h2>",
        as_image(plot_history(history)),
    ]
    if history.trainers:
        parts += ["<h2>Where the time went</h2>", _time_split(history)]
    if review and review.confusion:
        parts += ["<h2>Confusion matrix</h2>", _confusion(review.confusion, classes)]
        parts += ["<h2>Worst mistakes</h2>", _mistakes(review.mistakes, classes)]
    parts += [
        f"<h2>{escape(name)}</h2><pre>{escape(text)}</pre>" for name, text in settings.items()
    ]
    return document(title, "".join(parts), _STYLE)


def _name(number: int, classes: Sequence[str]) -> str:
    return escape(shortened(classes[number], _MOST_CHARACTERS) if number < len(classes) else number)


def _time_split(history: History) -> str:
    rows = []
    for trainer in history.trainers:
        seconds = trainer["seconds"]
        pieces = "".join(
            f'<div title="{phase}: {seconds[phase]:.1f} s" style="flex: '
            f'{1000 * seconds[phase]:.0f}; background: {colour}"></div>'
            for phase, colour in _COLOURS.items()
        )
        bar = Markup(f'<div class="bar">{pieces}</div>')
        rows.append(
            [
                trainer["rank"],
                trainer["host"],
                f"{trainer['batches']:,}",
                f"{sum(seconds.values()):.1f} s",
                bar,
            ]
        )
    keys = "".join(
        f'<span class="key" style="background: {colour}"></span>{phase}'
        for phase, colour in _COLOURS.items()
    )
    listed = table(["Trainer", "Host", "Batches", "Time", ""], rows)
    hint = advice(history.trainers, is_task=any("epoch" in row for row in history))
    return f"{listed}<p>{keys}</p><p>{escape(hint or '')}</p>"


def _confusion(counts: Counter[tuple[int, int]], classes: Sequence[str]) -> str:
    totals: Counter[int] = Counter()
    # For each class, the mistakes in which it is the label or the guess.
    troubles: Counter[int] = Counter()
    for (label, guess), count in counts.items():
        totals[label] += count
        mistakes = 0 if label == guess else count
        troubles[label] += mistakes
        troubles[guess] += mistakes
    shown = sorted(number for number, _ in troubles.most_common(_MOST_CLASSES))
    right = sum(counts[number, number] for number in totals) / totals.total()
    note = (
        f"{right:.1%} of {format_count(totals.total(), 'validation record')} are right. Rows are "
        "labels, and columns are predictions."
    )
    if len(troubles) > len(shown):
        note += f" These are the {len(shown)} most confused classes of {len(troubles):,}."
    lines = [
        "<tr><th></th>"
        + "".join(f'<th><div class="up">{_name(each, classes)}</div></th>' for each in shown)
        + "</tr>"
    ]
    for label in shown:
        cells = []
        for guess in shown:
            share = (counts[label, guess] / max(1, totals[label])) ** 0.5
            colour = "37, 99, 201" if label == guess else "217, 115, 13"
            ink = "; color: #fff" if share > 0.7 else ""
            cells.append(
                f'<td style="background: rgba({colour}, '
                f'{max(share, 0.03):.2f}){ink}">{counts[label, guess] or ""}</td>'
            )
        lines.append(f"<tr><th>{_name(label, classes)}</th>{''.join(cells)}</tr>")
    return f'<p>{note}</p><div class="wide"><table class="matrix">{"".join(lines)}</table></div>'


def _mistakes(mistakes: Sequence[Mistake], classes: Sequence[str]) -> str:
    cards = [
        f"<figure>{each.picture}<figcaption><b>{_name(each.label, classes)}</b>, taken for "
        f"<b>{_name(each.guess, classes)}</b> "
        f"({each.confidence:.0%})<br><small>{escape(each.id)}</small></figcaption></figure>"
        for each in mistakes
    ]
    return f'<div class="cards">{"".join(cards)}</div>' if cards else "<p>There are none.</p>"
