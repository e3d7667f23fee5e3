"""The options of `load` that decide how a graph is lowered."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Options:
    """Pickles store these by name, so a new one needs a default. `load` describes each."""

    trainable: bool = True
    optimize: bool = True
    float64: str = "exact"
    dequantize: bool = False
    format1_layers: bool = False  # for a migrated module with a hook or an adapter on a layer that would now be merged

    @property
    def flat(self) -> bool:
        """Whether the model becomes one function, in which rewrites may cross the boundaries of its blocks."""
        return self.optimize and not self.trainable
