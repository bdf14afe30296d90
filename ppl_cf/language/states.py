"""State names that come from a network or a table, and so mean what they spell."""

import math
from functools import cached_property

from ppl_cf.data import cells
from ppl_cf.errors import QueryError, listing


class SpeltStates(tuple[str, ...]):
    """The names of a site's values 0, 1, 2 and so on. Unlike those given with `states=`, "yes" is 1 and "10" is 10."""

    @cached_property
    def spelt(self) -> tuple[float | None, ...]:
        """The number that each state counts as, or None for a mere label."""
        numbers = cells.truths(self) or map(cells.quantity, self)
        return tuple(number if number is not None and math.isfinite(number) else None for number in numbers)

    @cached_property
    def are_quantities(self) -> bool:
        """Whether each state counts as a number of its own."""
        return len(set(self.spelt) - {None}) == len(self)

    @cached_property
    def positions(self) -> tuple[float, ...]:
        return tuple(map(float, range(len(self))))

    @cached_property
    def numbers(self) -> tuple[float, ...]:
        """What stands for each state in arithmetic: the number that it spells, or failing that its position."""
        return tuple(number or 0.0 for number in self.spelt) if self.are_quantities else self.positions

    def position(self, name: str, number: float) -> int:
        """The state that spells a number; or else the one at that position, if it spells none."""
        # Seven digits, so that a float32 0.1 is the state "0.1".
        rounded = number if number.is_integer() or number in self.spelt else float(f"{number:.7g}")
        if self.spelt.count(rounded) == 1:
            return self.spelt.index(rounded)
        if rounded not in self.spelt and number in self.positions and self.spelt[int(number)] is None:
            return int(number)
        raise QueryError(f"{name!r} takes the values {listing(self)}, not {number:g}. Name one of them.")

    def note(self, name: str) -> str:
        """The assumption that a result makes by using positions."""
        return f"the states of {name!r} count as their positions, from 0: {listing(self)}"
