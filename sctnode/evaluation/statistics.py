"""Whether models or sequences differ over the same patients: Friedman's test, then Nemenyi's."""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from scipy import stats

FEWEST_PATIENTS = 3


def compare(groups: Mapping[str, Mapping[str, float]]) -> dict[str, Any] | None:
    """Each group has a value by patient, and lower is better. Patients that all have count."""
    names = list(groups)
    patients = sorted(set.intersection(*map(set, groups.values()))) if groups else []
    if len(names) < 2 or len(patients) < FEWEST_PATIENTS:
        return None
    values = np.array([[groups[name][patient] for name in names] for patient in patients])
    (n, k), ranks = values.shape, stats.rankdata(values, axis=1)
    mean_ranks, middle = ranks.mean(axis=0), (k + 1) / 2
    # In this form it allows for ties, and holds for two groups, which scipy's does not take.
    scatter = ((ranks - middle) ** 2).sum()
    chi_square = (k - 1) * n**2 * ((mean_ranks - middle) ** 2).sum() / scatter if scatter else 0.0
    standard_error = np.sqrt(k * (k + 1) / (12 * n))
    return {
        "patients": n,
        "means": dict(zip(names, values.mean(axis=0), strict=True)),
        "mean_ranks": dict(zip(names, mean_ranks, strict=True)),
        "friedman_chi_square": chi_square,
        "friedman_p": stats.chi2.sf(chi_square, k - 1),
        "nemenyi": [
            {
                "between": [names[a], names[b]],
                "p": stats.studentized_range.sf(
                    abs(mean_ranks[a] - mean_ranks[b]) / standard_error, k, np.inf
                ),
            }
            for a, b in combinations(range(k), 2)
        ],
    }
