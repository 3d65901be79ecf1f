"""What a run finds. The JSON file is these classes, field for field."""

from dataclasses import dataclass, field


@dataclass
class Cell:
    """One contender's figure, or the reason why it has none."""

    value: float | None = None  # In the row's unit.
    reason: str | None = None
    wrong: bool = False
    round_seconds: list[float] = field(default_factory=list)
    error: float | None = None  # Relative, against fp64.
    mask_seconds: float | None = None


@dataclass
class Row:
    table: str  # The title under which the row is shown.
    unit: str
    workload: str
    dtype: str
    measure: str  # Such as "forward" or "backward".
    cells: dict[str, Cell]

    @property
    def is_wrong(self) -> bool:
        """Whether Fulmen gave a wrong result."""
        return self.cells["fulmen"].wrong

    @property
    def lead(self) -> float | None:
        """How many times better Fulmen is than the best of the others."""
        values = {name: cell.value for name, cell in self.cells.items() if cell.value}
        own = values.pop("fulmen", None)
        values.pop("portable", None)  # Fulmen's too.
        if own is None or not values:
            return None
        if self.unit.endswith("/s"):
            return own / max(values.values())
        return min(values.values()) / own
