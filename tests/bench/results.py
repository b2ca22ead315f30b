"""Formats benchmark results and compares them with their targets."""

from dataclasses import dataclass
from statistics import median


@dataclass
class Target:
    description: str
    value: float
    threshold: float
    unit: str
    is_upper_bound: bool = False
    digits: int = 1

    @property
    def is_met(self) -> bool:
        return self.value <= self.threshold if self.is_upper_bound else self.value >= self.threshold

    def __str__(self) -> str:
        verdict = "met" if self.is_met else "MISSED"
        target = (
            f"{'at most ' if self.is_upper_bound else ''}{round(self.threshold, self.digits):g}{self.unit}"
        )
        return f"{self.description}: {self.value:.{self.digits}f}{self.unit}, target {target}: {verdict}"


def format_median_and_range(values: list[float], digits: int = 1) -> str:
    return f"{median(values):.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(rows: list[dict[str, str]]) -> None:
    """Prints `rows` as a Markdown table, for docs/performance.md."""
    header = list(rows[0])
    print()
    for cells in [
        header,
        ["---"] * len(header),
        *([row.get(column, "") for column in header] for row in rows),
    ]:
        print("|", " | ".join(cells), "|")
    print(flush=True)
