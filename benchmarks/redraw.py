"""Redraw the docs' tables and plots from the raw results in benchmarks/published/.

It measures nothing. A table goes under the line ``<!-- table: NAME -->``.
"""

import argparse
import re
import sys
from collections import Counter
from pathlib import Path

from benchmarks import alarms, deepspeed_link, memory, predictors, ranks, records, saving, speed
from benchmarks.contest import published as contest
from benchmarks.convergence import published as convergence
from benchmarks.dropit import accuracy, cost, overhead
from benchmarks.elastic import report as elastic
from benchmarks.harness import markdown
from benchmarks.journal import Journal
from benchmarks.link import report as link
from benchmarks.link.__main__ import PARTS
from benchmarks.nodes import report as nodes
from benchmarks.trial import report as trial

_PLACE = re.compile(r"^(<!-- table: (.+) -->\n)(?:\n*(?:\|.*\n)+)?", re.MULTILINE)


def draw(figures: Path) -> dict[str, str]:
    """Write the plots, and return the tables by name."""
    found = {"contest": contest.draw(figures), "convergence": convergence.draw(figures), "link": {}}
    for part in PARTS:
        found["link"] |= link.draw(part, records.load(f"link.{part}"), figures)
    found["nodes"] = {p: table(records.load(f"nodes.{p}")) for p, table in nodes.TABLES.items()}
    found["dropit"] = cost.draw(records.load(cost.RECORD)) | {"accuracy": accuracy.draw()}
    found["dropit"]["overhead"] = overhead.draw(records.load(overhead.RECORD))
    found["alarms"] = alarms.draw(Journal(alarms.JOURNAL))
    found["trial"] = trial.draw(records.load("trial"))
    found["elastic"] = elastic.draw(records.load("elastic"))
    for module in (deepspeed_link, memory, predictors, ranks, saving, speed):
        name = module.__name__.removeprefix("benchmarks.")
        found[name] = module.draw(records.load(name))
    return {f"{name} {key}": table for name, own in found.items() for key, table in own.items()}


def without_targets(table: str) -> str:
    """They are for us, and say nothing to a user."""
    head, _, *rows = (line[2:-2].split(" | ") for line in table.splitlines())
    kept = [i for i, name in enumerate(head) if name != "target"]
    return markdown([head[i] for i in kept], ([row[i] for i in kept] for row in rows))


def fill(docs: Path, tables: dict[str, str]) -> None:
    pages = {page: page.read_text("utf-8") for page in docs.rglob("*.md")}
    places = Counter(place[2] for text in pages.values() for place in _PLACE.finditer(text))
    if odd := sorted(n for n in {*places, *tables} if places[n] != 1 or n not in tables):
        sys.exit(f"Each table needs one place in {docs}, and each place a table: {', '.join(odd)}")
    for page, text in pages.items():
        page.write_text(
            _PLACE.sub(lambda at: at[1] + without_targets(tables[at[2]]), text), "utf-8"
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.redraw", description=__doc__)
    parser.add_argument("--docs", type=Path, default=Path(__file__).parents[1] / "docs")
    docs = parser.parse_args().docs
    if not (docs / "figures").is_dir():
        parser.error(f"{docs} has no folder of figures. Name the docs, or a copy of them")
    fill(docs, tables := draw(docs / "figures"))
    print(f"Redrew {len(tables)} tables, and the plots, in {docs}")


if __name__ == "__main__":
    main()
