"""The return on each measured unit, beside the labels that its table gives it."""

from collections import defaultdict

from quickstudy.core.tasks import task_id
from quickstudy.report.markup import Parts, brief, note, table, tag
from quickstudy.report.measuring import Measured

_MOST_ROWS = 100


def return_by_unit(measured: Measured) -> Parts:
    main, units = measured.main, measured.table
    if units is None or not (keys := [name for name in units.columns if name in main.tasks[0]]):
        return []
    scored = defaultdict(list)
    for number, task in enumerate(main.tasks):
        scored[task_id([task[key] for key in keys])].append(number)
    rows = []
    for cells in zip(*units.columns.values(), strict=True):
        row = dict(zip(units.columns, cells, strict=True))
        if numbers := scored.get(task_id([row[key] for key in keys])):
            returns = main.returns[:, numbers].mean(axis=(1, 2))
            rows.append((returns[-1], returns[0], ["" if x is None else str(x) for x in cells]))
    if not rows:
        return []
    adapts = len(main.returns) > 1
    titles = ("before adapting", "after adapting") if adapts else ("", "return")
    shown = [
        (*cells, brief(before) if adapts else "", brief(after))
        for after, before, cells in sorted(rows)[:_MOST_ROWS]
    ]
    text = f"The table's {main.summary.split} units, with the lowest return first."
    more = [note(f"{len(rows) - len(shown)} more are not shown.")] * (len(rows) > len(shown))
    return [tag("p", text), table((*units.columns, *titles), shown), *more]
