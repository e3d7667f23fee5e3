"""The options of `load` that decide how a graph is lowered."""

from __future__ import annotations

from dataclasses import dataclass

FORMAT = 4  # of pickles and of the keys of a `state_dict`


@dataclass(frozen=True)
class Options:
    """The options of `load`, which describes each. Pickles store them by name, so a new one needs a default."""

    trainable: bool = True
    optimize: bool = True
    float64: str = "exact"
    dequantize: bool = False
    split_projections: bool = True
    batch_norms: bool | None = None
    dynamic_axes: tuple[tuple[str, int], ...] = ()
    # An older pickle is lowered to the tree that it was stored with. A rule that changes the tree or a name asks this.
    format: int = FORMAT

    @property
    def flat(self) -> bool:
        """Whether the model becomes one function, in which rewrites may cross the boundaries of its blocks."""
        return self.optimize and not self.trainable
