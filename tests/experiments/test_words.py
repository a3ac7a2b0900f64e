import json
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cosine
from scipy.stats import spearmanr

import coview
from coview.cli import main
from coview.datasets.word_vectors import WordVectors, read_word_vectors, write_word_vectors
from coview.datasets.words import Ratings, read_words
from coview.experiments.result_store import METHOD_NAMES
from coview.experiments.words import WordSettings, evaluate_word_method, run_words
from coview.experiments.words.embedding_spaces import split_pairs
from coview.experiments.words.scoring import (
    compute_pair_cosines,
    compute_precision_at_k,
    compute_spearman,
    cross_validate_spearman,
)


def make_random_ratings(rng, n_pairs=30):
    pair = np.repeat(np.arange(n_pairs), 4)
    return Ratings(
        rng.integers(20, size=(n_pairs, 2, 2)), np.arange(n_pairs) % 3, pair, rng.integers(1, 8, len(pair))
    )


@settings(max_examples=15)
@given(st.integers(0, 2**32 - 1))
def test_spearman_matches_scipy_on_individual_ratings(seed):
    rng = np.random.default_rng(seed)
    ratings, vectors = make_random_ratings(rng), rng.normal(size=(20, 5))
    cosines = compute_pair_cosines(ratings, vectors, np.tanh)
    expected = [1 - cosine(*np.tanh(vectors[sides]).sum(axis=1)) for sides in ratings.word_indices]
    np.testing.assert_allclose(cosines, expected, atol=1e-12)
    tied, mask = cosines.round(1), ratings.group_ids != 1
    rating_mask = mask[ratings.pair_indices]
    rho = spearmanr(tied[ratings.pair_indices][rating_mask], ratings.rating_values[rating_mask]).statistic
    assert compute_spearman(ratings, tied, mask) == pytest.approx(100 * rho)


def test_cross_validated_spearman_and_bootstrap_match_reference():
    rng = np.random.default_rng(0)
    ratings = make_random_ratings(rng)
    by_pair = ratings.rating_values.reshape(30, 4)
    cosines = {group: by_pair.mean(axis=1) + rng.normal(size=30) for group in range(3)}

    def compute_reference_score(pairs):
        tested = {group: pairs[pairs % 3 != group] for group in range(3)}
        rhos = [
            spearmanr(np.repeat(cosines[g][p], 4), by_pair[p].ravel()).statistic for g, p in tested.items()
        ]
        return 100 * np.mean(rhos)

    scores = cross_validate_spearman(ratings, cosines, seed=0)
    resampled = [
        compute_reference_score(3 * rng.integers(10, size=30) + np.arange(30) % 3) for _ in range(200)
    ]
    assert scores[0] == pytest.approx(compute_reference_score(np.arange(30)))
    assert scores[1:].std() == pytest.approx(np.std(resampled), rel=0.15)
    assert scores[1:].mean() == pytest.approx(np.mean(resampled), abs=1.5)


def test_any_listed_translation_counts_once():
    queries = np.array([[3, 2, 1], [1, 3, 2], [3, 1, 2], [1, 2, 3]])
    answers = np.array([[0, 0], [0, 1], [1, 2], [2, 1], [3, 0], [3, 2]])
    assert compute_precision_at_k(queries, np.eye(3), answers, (1, 2, 3)) == [50, 75, 100]


def test_splits_have_disjoint_source_words():
    pairs = np.c_[np.repeat(np.arange(50), 3), np.arange(150)]
    words = [set(part[:, 0]) for part in split_pairs(pairs, 0)]
    assert [len(part) for part in words] == [40, 5, 5]
    assert set.union(*words) == set(range(50))
    with pytest.raises(ValueError, match="at least 30"):
        split_pairs(pairs[:30], 0)


@pytest.fixture
def files(tmp_path):
    """Two languages that share three latent factors, which determine the ratings."""
    rng = np.random.default_rng(0)
    meaning = rng.normal(size=(320, 3))
    paths = {name: tmp_path / f"{name}.txt" for name in ("source", "target", "dictionary")}
    for name, width in (("source", 7), ("target", 6)):
        factors = np.c_[meaning + rng.normal(0, 0.02, meaning.shape), rng.normal(0, 2, (320, width - 3))]
        vocabulary = WordVectors(
            [f"{name[0]}{n}" for n in range(320)], factors @ rng.normal(size=(width, width))
        )
        write_word_vectors(paths[name], vocabulary)
    paths["dictionary"].write_text("".join(f"s{n} t{n}\n" for n in range(300)) + "s1 unknown\n")
    phrases, single = [], []
    for number, (a, b, c, d) in enumerate(rng.integers(320, size=(120, 4))):
        rating = -cosine(meaning[a] + meaning[b], meaning[c] + meaning[d])
        phrases.append(
            f"p {('adjectivenouns', 'verbobjects')[number % 2]} {number % 3} s{a} s{b} s{c} s{d} {rating}\n"
        )
        single.append(f"s{a}\ts{b}\t{-cosine(meaning[a], meaning[b])}\n")
    (tmp_path / "phrase_similarities.txt").write_text("".join(phrases))
    (tmp_path / "EN-SIMLEX-999.txt").write_text("".join(single))
    return paths


def test_cca_recovers_shared_factors(tmp_path, files):
    data = read_words(tmp_path, **files)
    raw, whitened, cca = (
        evaluate_word_method(data, method, WordSettings())[0] for method in ("raw", "whitened", "cca")
    )
    assert cca["phrases"]["mean"]["score"] > 95 > 75 > whitened["phrases"]["mean"]["score"]
    assert cca["similarity"]["SimLex-999"] > 95
    assert cca["translation"]["at_5"] == 100 and cca["translation"]["with_rivals"] > 90
    gain = cca["phrases"]["gain"]
    assert gain["score"] == pytest.approx(cca["phrases"]["mean"]["score"] - raw["phrases"]["mean"]["score"])
    assert 0 < gain["interval"][0] < gain["score"] < gain["interval"][1]


def test_space_selection_ignores_test_ratings(tmp_path, files):
    data = read_words(tmp_path, **files)
    reversed_elsewhere = {
        name: ratings._replace(
            rating_values=np.where(ratings.group_ids[ratings.pair_indices] == 0, 1, -1)
            * ratings.rating_values
        )
        for name, ratings in data.ratings.items()
    }
    before, after = (
        evaluate_word_method(variant, "cca", WordSettings(correlation_powers=(0, 2)))[0]["phrases"]["choices"]
        for variant in (data, replace(data, ratings=reversed_elsewhere))
    )
    assert [choices["correlation_power"] for choices in before] == [2, 2, 2]
    assert [choices["correlation_power"] for choices in after] == [2, 0, 0]


@pytest.mark.parametrize("with_ratings", [True, False])
def test_command_writes_whole_vocabulary(tmp_path, files, capsys, with_ratings):
    inputs = [f"--{name}={path}" for name, path in files.items()] + [f"--data-dir={tmp_path}"] * with_ratings
    assert main(["reproduce", "words", *inputs, "-o", str(tmp_path / "out"), "--only=raw", "--only=cca"]) == 0
    out, err = capsys.readouterr()
    directory = tmp_path / "out" / "words-quick-seed0"
    row = json.loads(directory.with_suffix(".json").read_text())["rows"]["cca"]
    assert out.split()[-4:] == [
        f"{row['translation'][k]:.1f}" for k in ("at_1", "at_5", "by_similarity", "with_rivals")
    ]
    assert ("46.6 / 37.7 / 42.2" in out) == with_ratings
    assert "such as unknown" in err
    assert (directory / "not-found.txt").read_text() == "dictionary (target)\tunknown\n"
    for view, name in enumerate(("source", "target")):
        original, written = read_word_vectors(files[name]), read_word_vectors(directory / f"{name}.vec")
        assert written.words == original.words
        np.testing.assert_array_equal(
            written.vectors, coview.load(directory / "cca.coview").transform(original.vectors, view)
        )


@pytest.mark.parametrize("method", [method for method in METHOD_NAMES if method != "cca"])
def test_every_method_runs_with_extra_parameters(tmp_path, files, method):
    params = {"kcca": {"rank": 20}, "autocca": {"members": ["linear"]}}.get(
        method, {"hidden_layer_sizes": (8,), "max_epochs": 2}
    )
    store, best, written = run_words(tmp_path / "out", read_words(**files), only=[method], params=params)
    assert (best, len(written)) == (method, 1 if method == "splitae" else 2)
    assert store.path.name != "words-quick-seed0.json"
    saved = coview.load(written[0].with_name(f"{method}.coview")).get_params()
    assert all(np.array_equal(saved[name], value) for name, value in params.items())


def test_raw_vectors_reproduce_reference_scores(data_dir):
    row = evaluate_word_method(read_words(data_dir), "raw", WordSettings())[0]
    assert row["all_phrases"] == pytest.approx({"AN": 45.9, "VN": 38.7}, abs=0.05)
