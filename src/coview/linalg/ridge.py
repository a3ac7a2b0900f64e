"""Selection of each view's ridge by cross-validated correlation, computed from moments alone."""

from collections.abc import Callable, Container, Iterable, Sequence
from itertools import combinations
from math import dist

import numpy as np

from coview.linalg.backend import solve_generalized_eigh
from coview.linalg.eigensolvers import KrylovSolution, approximate_leading_directions
from coview.linalg.moments import Moments, compute_pearson
from coview.linalg.solve import Projection
from coview.runtime.array_api import Array, convert_like, get_namespace, to_numpy
from coview.runtime.threads import map_small_problems

#: The candidate ridges, as multiples of a view's typical variance along its principal axes.
RIDGE_GRID = np.logspace(-7.5, 2, 20)
# Grid indices between the candidates of the first scan.
_SCAN_STEP = 4
# Score per grid index, times the validation row count: of equally good ridges, the largest is selected.
_TIE_BREAK_BONUS = 0.05
# Lower bounds on a component's validation variance; its training variance is 1. A component that memorizes a
# few training rows is nearly constant on other rows, where it can still have a high correlation.
_VARIANCE_FLOOR = 0.01
_STRICT_VARIANCE_FLOOR = 0.1

#: One index into the grid for each view.
_Candidate = tuple[int, ...]
_Scorer = Callable[[_Candidate], float]
#: A fold's training and validation moments, and optionally its own penalties.
Split = tuple[Moments, Moments] | tuple[Moments, Moments, Sequence[Array | None] | None]


class _RidgePath:
    """One fold's CCA for any ridges. In the views' eigenbases, a ridge only rescales the axes."""

    def __init__(
        self,
        n_components: int,
        train: Moments,
        validation: Moments,
        penalties: Sequence[Array | None] | None,
    ) -> None:
        penalties = penalties or [None] * len(train.column_counts)
        xp = get_namespace(train.scatter)
        self.validation = validation
        self._n_components = n_components
        self.eigenvalues: list[Array] = []
        self._train_means = [train.mean[columns] for columns in train.view_slices]
        self._whitening: list[Array] = []
        for view, penalty in enumerate(penalties):
            eigenvalues, axes = _compute_principal_axes(train.compute_covariance(view, view), penalty)
            # LAPACK's signs depend on the order of the features, and the effect of a random start must not.
            mean_difference = (validation.mean - train.mean)[train.view_slices[view]] @ axes
            std = xp.sqrt(eigenvalues)
            self.eigenvalues.append(eigenvalues)
            self._whitening.append(axes / xp.where(mean_difference < 0, -std, std))
        # In float32, rounding errors would decide between small ridges when features outnumber rows.
        self._cross_covariances = {
            (i, j): self._whitening[i].T @ train.compute_covariance(i, j) @ self._whitening[j]
            for i, j in combinations(range(len(penalties)), 2)
        }

    def compute_projections(
        self, ridges: Sequence[float], warm_start: Array | None, depth: int
    ) -> tuple[list[Projection], KrylovSolution]:
        """Return the projections to components that are standardized on the training rows."""
        xp = get_namespace(self.eigenvalues[0])
        scales = [
            xp.sqrt(eigenvalues / (eigenvalues + ridge))[:, None]
            for eigenvalues, ridge in zip(self.eigenvalues, ridges, strict=True)
        ]
        solution = approximate_leading_directions(
            self._cross_covariances, scales, self._n_components, warm_start, depth
        )
        projections = []
        for view, scale in enumerate(scales):
            coefficients = solution.directions[view] * scale
            std = xp.sqrt(xp.sum(coefficients**2, axis=0))
            weights = self._whitening[view] @ (coefficients / xp.where(std > 0, std, 1.0))
            projections.append(Projection(weights, self._train_means[view] @ weights))
        return projections, solution

    def sum_validation_products(self, projections: Sequence[Projection], center: bool) -> np.ndarray:
        """Return, as (views, views, components), the sums of products of corresponding components.

        Only the upper triangle is filled. With `center`, the validation rows' own mean is subtracted.
        """
        slices = self.validation.view_slices
        means = [
            projection(self.validation.mean[columns])
            for projection, columns in zip(projections, slices, strict=True)
        ]
        sums = np.zeros((len(slices), len(slices), len(means[0])))
        for j, second in enumerate(projections):
            products = self.validation.scatter[: slices[j].stop, slices[j]] @ second.weights
            for i in range(j + 1):
                total = (projections[i].weights * products[slices[i]]).sum(axis=0)
                if not center:
                    total += self.validation.row_count * means[i] * means[j]
                sums[i, j] = to_numpy(total)
        return sums


class RidgeSearch:
    """A coarse-to-fine search over `RIDGE_GRID`.

    Args:
        ridges: Each view's fixed ridge, or `None` to select it.
        splits: The training and validation moments of each fold. Folds may differ in their features.
        n_components: How many components count towards the score.
        penalties: As in `solve_cca`, for the folds that do not specify any.
        min_ridge: Entries of `RIDGE_GRID` below this are not tried.
    """

    def __init__(
        self,
        ridges: Sequence[float | None],
        splits: Iterable[Split],
        n_components: int,
        penalties: Sequence[Array | None] | None = None,
        min_ridge: float = 0.0,
    ) -> None:
        self._fixed_ridges = ridges
        self._n_components = n_components
        self._grid = RIDGE_GRID[min_ridge <= RIDGE_GRID]

        def build_path(split: Split) -> _RidgePath:
            train, validation, *fold_penalties = split
            return _RidgePath(n_components, train, validation, *(fold_penalties or [penalties]))

        self._paths = map_small_problems(build_path, splits)
        self._row_count = sum(path.validation.row_count for path in self._paths)
        # Weighting by the eigenvalues themselves keeps axes near the rank tolerance from counting.
        self._typical_variances = [
            float((values / values.sum()) @ values) if len(values) else 1.0
            for values in self._paths[0].eigenvalues
        ]
        self._solutions: dict[_Candidate, list[tuple[list[Projection], KrylovSolution]]] = {}

    def select_ridges(self, *, per_view: bool = True, strict_variance_floor: bool = False) -> list[float]:
        """Return the best ridges: one grid index for all views, then refined for each view if `per_view`.

        `strict_variance_floor` also penalizes components that owe most of their variance to a few rows.
        """
        score = self._make_scorer(
            _STRICT_VARIANCE_FLOOR if strict_variance_floor else _VARIANCE_FLOOR, center=False
        )
        return self._get_ridges(self._search(score, per_view))

    def compute_best_projections(self, *, per_view: bool) -> list[list[Projection]]:
        """Return each fold's projections at the best ridges, for comparing feature maps.

        Features that memorize training rows give new rows nearly one value in every view. So each fold is
        centered on its own mean here, and the strict variance floor applies.
        """
        best = self._search(self._make_scorer(_STRICT_VARIANCE_FLOOR, center=True), per_view)
        return [projections for projections, _ in self._solutions[best]]

    def _search(self, score: _Scorer, per_view: bool) -> _Candidate:
        best = self._search_shared_index(score)
        for view in range(len(best)) if per_view else ():
            best = self._refine_view(best, view, score)
        return best

    def _search_shared_index(self, score: _Scorer) -> _Candidate:
        """Scan the whole grid, since the score can have plateaus and several modes, then halve the step."""
        views = range(len(self._fixed_ridges))
        largest = (len(self._grid) - 1,) * len(views)
        # The solver converges fastest at large ridges, so the chain of warm starts begins there.
        scan = [
            self._shift_candidate(largest, views, -step) for step in range(2, len(self._grid), _SCAN_STEP)
        ]
        center = max(scan, key=score)
        best = max((self._shift_candidate(center, views, step) for step in (0, 2, -2)), key=score)
        # The peak lies on the side of the better neighbor.
        direction = max(1, -1, key=lambda sign: score(self._shift_candidate(best, views, 2 * sign)))
        return max(best, self._shift_candidate(best, views, direction), key=score)

    def _refine_view(self, start: _Candidate, view: int, score: _Scorer) -> _Candidate:
        """Move one view's ridge up, or else down, for as long as the score improves."""
        best = start
        for step in (2, -2):
            while score(neighbor := self._shift_candidate(best, [view], step)) > score(best):
                best = neighbor
            if best != start:
                break
        return best

    def _shift_candidate(self, candidate: _Candidate, views: Container[int], step: int) -> _Candidate:
        """Move the given views' indices within the grid. A view with a fixed ridge keeps its index."""
        return tuple(
            min(max(index + step, 0), len(self._grid) - 1) if view in views and ridge is None else index
            for view, (index, ridge) in enumerate(zip(candidate, self._fixed_ridges, strict=True))
        )

    def _get_ridges(self, candidate: _Candidate) -> list[float]:
        return [
            float(variance * self._grid[index]) if ridge is None else ridge
            for ridge, variance, index in zip(
                self._fixed_ridges, self._typical_variances, candidate, strict=True
            )
        ]

    def _make_scorer(self, variance_floor: float, center: bool) -> _Scorer:
        scores: dict[_Candidate, float] = {}

        def score_candidate(candidate: _Candidate) -> float:
            if candidate not in scores:
                nearest = min(scores, key=lambda scored: dist(scored, candidate), default=None)
                self._solve_folds(candidate, nearest)
                score = self._score_solutions(candidate, variance_floor, center)
                # An unresolved warm start hides overfitting, whereas a random start exposes it.
                is_unresolved = any(solution.is_unresolved for _, solution in self._solutions[candidate])
                if is_unresolved and score > max(scores.values()):
                    self._solve_folds(candidate, None)
                    score = self._score_solutions(candidate, variance_floor, center)
                scores[candidate] = score
            return scores[candidate]

        return score_candidate

    def _solve_folds(self, candidate: _Candidate, start: _Candidate | None) -> None:
        """Solve each fold, warm-started from its solution for the candidate `start`."""
        warm_starts: list[Array | None] = [None] * len(self._paths)
        if start is not None:
            warm_starts = [solution.warm_start for _, solution in self._solutions[start]]
        # A nearby start needs fewer Krylov blocks.
        depth = 2 if start is not None and dist(start, candidate) < _SCAN_STEP else 3
        ridges = self._get_ridges(candidate)
        self._solutions[candidate] = map_small_problems(
            lambda fold: self._paths[fold].compute_projections(ridges, warm_starts[fold], depth),
            range(len(self._paths)),
        )

    def _score_solutions(self, candidate: _Candidate, variance_floor: float, center: bool) -> float:
        views = range(len(candidate))
        sums = np.zeros((len(views), len(views), self._n_components))
        for path, (projections, _) in zip(self._paths, self._solutions[candidate], strict=True):
            # A fold of low rank has fewer components.
            fold_sums = path.sum_validation_products(projections, center)
            sums[:, :, : fold_sums.shape[2]] += fold_sums
        squares = np.maximum(sums[views, views], variance_floor * self._row_count)
        correlations = np.mean(
            [compute_pearson(sums[i, j], squares[i], squares[j]) for i, j in combinations(views, 2)], axis=0
        )
        # Signed squares give strong components more weight than those that are noise.
        score = float(correlations @ np.abs(correlations))
        return score + _TIE_BREAK_BONUS * sum(candidate) / len(candidate) / self._row_count


def _compute_principal_axes(covariance: Array, penalty: Array | None) -> tuple[Array, Array]:
    """Return the eigenvalues above rounding error, largest first, and their eigenvectors."""
    xp = get_namespace(covariance)
    if penalty is None:
        eigenvalues, axes = xp.linalg.eigh(covariance)
    else:
        eigenvalues, axes = solve_generalized_eigh(covariance, convert_like(penalty, covariance))
    # Dividing by a kernel matrix magnifies rounding errors.
    tolerance = 1e-12 if penalty is None else 1e-9
    is_kept = eigenvalues > max(float(eigenvalues[-1]), 0) * tolerance
    return xp.flip(eigenvalues[is_kept], axis=0), xp.flip(axes[:, is_kept], axis=1)
