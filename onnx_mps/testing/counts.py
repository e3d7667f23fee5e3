"""The tally of work given to the virtual device."""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Counts:
    """What was asked of the device, by operator or shader name."""

    launches: Counter[str] = field(default_factory=Counter)
    waits: Counter[str] = field(default_factory=Counter)
    uploads: Counter[str] = field(default_factory=Counter)

    def clear(self) -> None:
        for counter in (self.launches, self.waits, self.uploads):
            counter.clear()


COUNTS = Counts()
