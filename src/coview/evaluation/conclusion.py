"""The three conclusions of a significance test: associated, unrelated and ambiguous."""

from dataclasses import dataclass
from typing import Literal

#: The checks that infer dependence between rows. Allowing them evaluates the rows as independent.
DEPENDENCE_CHECKS = ("series", "replicates")
_CAUSES = {"series": "row order, trend or season", "replicates": "the similarity of repeated subjects"}
_REMEDIES = {
    "series": "the rows are only sorted, or a shared trend or season is what you are looking for",
    "replicates": "those rows are different subjects",
}


@dataclass(frozen=True)
class Conclusion:
    """Whether the views are associated, at the 5% level.

    Attributes:
        status: "associated" if a component is significant under the dependence that the rows have;
            "ambiguous" if one is significant only with the rows taken as independent; else "unrelated".
        correlation: The largest held-out correlation under that dependence.
        independent_correlation: If ambiguous, the same with the rows taken as independent.
        allow: If ambiguous, the value of `allow` that settles it: "series" or "replicates".
    """

    status: Literal["associated", "unrelated", "ambiguous"]
    correlation: float
    independent_correlation: float | None = None
    allow: str | None = None

    @property
    def message(self) -> str:
        """The conclusion as text."""
        if self.status == "associated":
            return "The views are significantly associated on held-out pairs."
        if self.allow is None:
            return "No component is significant on held-out pairs: the views look unrelated."
        return (
            f"The association cannot be separated from {_CAUSES[self.allow]}: the held-out correlation is "
            f"{self.independent_correlation:.2f} if the rows are independent, but {self.correlation:.2f} and "
            f"not significant otherwise. If {_REMEDIES[self.allow]}, pass --allow {self.allow} "
            f"(in Python, allow=[{self.allow!r}])."
        )
