"""An exact test of whether outcomes depend on the source that produced them."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping
from typing import Any

CONCENTRATION = 0.5  # of the Dirichlet prior on a source's outcomes; below 1, it expects sources to repeat themselves
MIN_LOG_EVIDENCE = math.log(1e9)  # a false alarm in under 1 in 1e9 tests; a run makes some thousands


class ContingencyTable:
    """Counts of (source, outcome) pairs.

    If outcomes are independent of sources, all arrangements of the observed outcomes are equally likely. The
    likelihood ratio of a Dirichlet-multinomial model for each source against that is an e-value.
    """

    def __init__(self) -> None:
        self._counts: dict[tuple[Hashable, Hashable], int] = {}
        self._total, self._next_test = 0, 16

    def add(self, source: Hashable, outcome: Hashable) -> bool:
        """Count one outcome. Returns whether the outcomes so far depend on their sources."""
        self._counts[source, outcome] = self._counts.get((source, outcome), 0) + 1
        self._total += 1
        if self._total < self._next_test:
            return False
        self._next_test += self._total // 4  # geometric, so that testing takes amortized constant time
        return compute_dependence_evidence(self._counts) > MIN_LOG_EVIDENCE


def compute_dependence_evidence(counts: Mapping[tuple[Any, Any], int], concentration: float = CONCENTRATION) -> float:
    """The logarithm of the e-value of `ContingencyTable`, for counts by (source, outcome)."""
    total = sum(counts.values())
    sources, outcomes = Counter[Hashable](), Counter[Hashable]()
    for (source, outcome), count in counts.items():
        sources[source] += count
        outcomes[outcome] += count
    evidence = math.lgamma(total + 1) - sum(math.lgamma(count + 1) for count in outcomes.values())
    evidence -= sum(math.lgamma(concentration + count) - math.lgamma(concentration) for count in sources.values())
    for (_, outcome), count in counts.items():
        prior = concentration * outcomes[outcome] / total
        evidence += math.lgamma(prior + count) - math.lgamma(prior)
    return evidence
