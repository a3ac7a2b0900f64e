"""One row of the word table: select a method's embedding space on tuning data, and score it."""

from typing import Any

import numpy as np

from coview.datasets.words import PHRASE_TYPES, Ratings, WordData
from coview.evaluation.matching import best_partners
from coview.experiments.words.embedding_spaces import (
    BASELINE_METHOD,
    EmbeddingSpace,
    WordSettings,
    fit_spaces,
    split_pairs,
)
from coview.experiments.words.scoring import (
    compute_hit_percentage,
    compute_pair_cosines,
    compute_precision_at_k,
    compute_spearman,
    cross_validate_spearman,
)

# Vector files list words by falling frequency, and the long tail of two million is mostly not words.
_MAX_CANDIDATE_WORDS = 200_000
_MAX_DISTRACTOR_WORDS = 50_000


def evaluate_word_method(data: WordData, method: str, settings: WordSettings) -> tuple[dict[str, Any], Any]:
    """Return JSON-serialisable scores, and the selected model (None for the baseline and the control).

    `tuning_score` ranks the methods: it is the mean phrase correlation of the groups, or without phrase
    ratings the translation precision on the tuning words. The selected model maximises it.
    """
    split = split_pairs(data.pairs, settings.seed)
    spaces = fit_spaces(data, split, method, settings)
    row: dict[str, Any] = {}
    tuning_scores = np.zeros(len(spaces))
    if spaces[0].model is not None:
        tuning_scores = np.array(
            [score_translation(data, space.model, split.tune, (1,))[0] for space in spaces]
        )
        translator = spaces[tuning_scores.argmax()]
        at_1, at_5 = score_translation(data, translator.model, split.test, (1, 5))
        row["translation"] = {"at_1": at_1, "at_5": at_5, "choices": translator.hyperparameters}
        if 1 in translator.model.encoded_views_:
            row["translation"] |= score_translation_by_log_odds(data, translator.model, split.test)
    phrases = {name: data.ratings[name] for name in PHRASE_TYPES if name in data.ratings}
    if phrases:
        row["phrases"], tuning_scores = _compute_phrase_scores(
            phrases, data.source.vectors, spaces, settings.seed
        )
    selected = spaces[tuning_scores.argmax()]
    scores = {
        name: compute_spearman(ratings, compute_pair_cosines(ratings, data.source.vectors, selected.embed))
        for name, ratings in data.ratings.items()
    }
    row["similarity"] = {name: score for name, score in scores.items() if name not in phrases}
    # Any other row's score on all phrases would include those on which its space was selected.
    if method == BASELINE_METHOD:
        row["all_phrases"] = {name: scores[name] for name in phrases}
    row |= {"choices": selected.hyperparameters, "tuning_score": float(tuning_scores.max())}
    return row, selected.model


def score_translation(data: WordData, model: Any, pairs: np.ndarray, ks: tuple[int, ...]) -> list[float]:
    """Return the translation precision@k of the source words in `pairs`.

    A model without an encoder for the target language predicts the raw target vector instead.
    """
    queries, candidates, answers = _make_retrieval_task(data, pairs)
    if 1 in model.encoded_views_:
        queries, candidates = model.transform(queries), model.transform(candidates, view=1)
    else:
        mean = candidates.mean(axis=0)
        queries, candidates = model.predict(queries) - mean, candidates - mean
    return compute_precision_at_k(queries, candidates, answers, ks)


def score_translation_by_log_odds(data: WordData, model: Any, pairs: np.ndarray) -> dict[str, float]:
    """Return precision@1 by the model's log-odds, without and with other source words as distractors."""
    queries, candidates, answers = _make_retrieval_task(data, pairs)
    query_keys = model.match_keys(queries)
    candidate_keys = model.match_keys(candidates, view=1)
    distractor_keys = model.match_keys(data.source.vectors[:_MAX_DISTRACTOR_WORDS])
    return {
        name: compute_hit_percentage(best_partners(query_keys, candidate_keys, rivals=keys).indices, answers)
        for name, keys in (("by_similarity", None), ("with_rivals", distractor_keys))
    }


def _make_retrieval_task(data: WordData, pairs: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the query vectors, the candidate vectors, and `pairs` as indices into them."""
    words, query_indices = np.unique(pairs[:, 0], return_inverse=True)
    frequent_words = np.arange(min(len(data.target.words), _MAX_CANDIDATE_WORDS))
    candidate_indices = np.union1d(frequent_words, data.pairs[:, 1])
    answers = np.c_[query_indices, np.searchsorted(candidate_indices, pairs[:, 1])]
    return data.source.vectors[words], data.target.vectors[candidate_indices], answers


def _compute_phrase_scores(
    phrases: dict[str, Ratings], vectors: np.ndarray, spaces: list[EmbeddingSpace], seed: int
) -> tuple[dict[str, Any], np.ndarray]:
    """Select a space on each group and test it on the others; also return each space's mean tuning score."""
    groups = np.unique(np.concatenate([ratings.group_ids for ratings in phrases.values()])).tolist()
    if len(groups) < 2 or any(set(ratings.group_ids) != set(groups) for ratings in phrases.values()):
        raise ValueError("Each type of phrase needs ratings in the same two or more groups (the column ver).")
    cosines = {}
    tuning_scores = np.zeros((len(groups), len(spaces)))
    for name, ratings in phrases.items():
        cosines[name] = [compute_pair_cosines(ratings, vectors, space.embed) for space in spaces]
        for index, group in enumerate(groups):
            mask = ratings.group_ids == group
            tuning_scores[index] += [compute_spearman(ratings, values, mask) for values in cosines[name]]
    tuning_scores /= len(phrases)
    best_indices = dict(zip(groups, tuning_scores.argmax(axis=1), strict=True))
    scores = {}
    baseline_scores = []
    for type_seed, (name, ratings) in enumerate(phrases.items(), start=seed):
        best_cosines = {group: cosines[name][index] for group, index in best_indices.items()}
        scores[name] = cross_validate_spearman(ratings, best_cosines, type_seed)
        baseline_cosines = dict.fromkeys(groups, compute_pair_cosines(ratings, vectors))
        baseline_scores.append(cross_validate_spearman(ratings, baseline_cosines, type_seed))
    scores["mean"] = np.mean(list(scores.values()), axis=0)
    scores["gain"] = scores["mean"] - np.mean(baseline_scores, axis=0)
    summary: dict[str, Any] = {}
    for name, values in scores.items():
        interval_95 = np.percentile(values[1:], [2.5, 97.5])
        summary[name] = {"score": float(values[0]), "interval": interval_95.tolist()}
    summary["choices"] = [spaces[index].hyperparameters for index in best_indices.values()]
    return summary, tuning_scores.mean(axis=0)
