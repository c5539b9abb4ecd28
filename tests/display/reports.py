"""Reading a report in a browser, and making a run that is large."""

import json
from datetime import datetime, timedelta

import flox
from flox.runs.table import CsvTable


def section(page, title):
    return page.locator("section", has=page.get_by_role("heading", name=title))


def rows_of(page, title):
    """The text of each cell in a section's tables, even of what is folded away."""
    cells = "rows => rows.map(row => [...row.cells].map(cell => cell.textContent))"
    return section(page, title).locator("tbody tr").evaluate_all(cells)


def enlarged(folder, rounds, endpoints):
    """Repeat the first round and task of the run in `folder`. Every hundredth task fails."""
    run = flox.Run.open(folder)
    names, start = [f"pi-{index}" for index in range(endpoints)], datetime(2030, 1, 1)

    def at(seconds):
        return (start + timedelta(seconds=seconds)).isoformat() + "+00:00"

    rows, tasks = [], []
    for n in range(1, rounds + 1):
        times = {"finish_timestamp": at(n + 1), "round_seconds": 1}
        rows.append(run.rounds[0] | times | {"round": n, "test_loss": 1 / n})
        for index, name in enumerate(names):
            times = {"submit_timestamp": at(n), "receive_timestamp": at(n + 0.5 + (index == 1) / 3)}
            fault = {} if len(tasks) % 100 else {"status": "lost", "error": f"fault {len(tasks)}"}
            tasks.append(run.tasks[0] | times | fault | {"round": n, "endpoint": name})
    CsvTable(folder / "rounds.csv").rewrite(rows)
    CsvTable(folder / "tasks.csv").rewrite(tasks)
    record = json.loads((folder / "run.json").read_text())
    record["settings"]["endpoints"] = {name: {"path_dir": name} for name in names}
    (folder / "run.json").write_text(json.dumps(record))
    return folder
