import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from references import compute_pearson

import coview
from coview.cli import main
from coview.data.dataset import MultiViewDataset
from coview.datasets.speech import SpeakerFold, SpeakerSplit, read_speech
from coview.experiments.speech import SpeechSettings, Weights, run_speech, speech_row
from coview.experiments.speech.encoder import make_window_encoders
from coview.experiments.speech.presets import get_preset_settings
from coview.experiments.speech.tandem import HeldOutSentences, TandemSystem, TrainingConfig
from coview.preprocessing import Lags


def write_corpus(directory, seed=0, scramble=None):
    """Phones move two articulators, which have a low signal-to-noise ratio in each audio frame."""
    rng = np.random.default_rng(seed)
    targets = 2 * np.array([[1, 1], [1, -1], [-1, 1], [-1, -1]])
    mixing = np.linalg.qr(rng.normal(size=(8, 8)))[0]
    phone = np.repeat(np.cumsum(rng.integers(1, 4, 24 * 8)) % 4, 10)
    position = targets[phone] + rng.normal(0, 0.2, (len(phone), 2))
    audio = np.c_[position + rng.normal(size=position.shape), rng.normal(0, 12, (len(phone), 6))] @ mixing
    speaker = np.repeat(["ann", "bo", "cy"], 8)
    frame_speakers = np.repeat(speaker, 80)
    audio[frame_speakers == "bo"] = 3 * audio[frame_speakers == "bo"] + 50
    if scramble:
        position[frame_speakers == scramble] = rng.normal(size=(640, 2))
    directory.mkdir(exist_ok=True)
    np.savez(
        directory / "corpus.npz",
        mfcc=audio,
        ema=position,
        phone=phone,
        offsets=80 * np.arange(25),
        speaker=speaker,
        sentence=np.arange(24) % 4,
    )
    return directory


SMALL_SETTINGS = SpeechSettings(
    n_components=(2,), n_gaussians=(1,), feature_weights=(1,), insertion_penalties=(0, 5, 10)
)


def test_cca_features_outperform_mfcc_and_pca(tmp_path):
    corpus = read_speech(write_corpus(tmp_path)).normalised()
    mfcc, pca, cca = (speech_row(corpus, method, SMALL_SETTINGS) for method in ("mfcc", "pca", "cca"))
    assert cca["phone_error"] < 10
    assert min(mfcc["phone_error"], pca["phone_error"]) > 40
    for metric in ("phone_error", "frame_error"):
        assert mfcc[metric] == pytest.approx(np.mean([part[metric] for part in mfcc["speakers"].values()]))


def test_held_out_speaker_articulation_does_not_leak(tmp_path):
    original, scrambled = (
        speech_row(read_speech(write_corpus(tmp_path, scramble=speaker)).normalised(), "cca", SMALL_SETTINGS)
        for speaker in (None, "ann")
    )
    assert original["speakers"]["ann"] == scrambled["speakers"]["ann"]
    assert original["folds"][0] == scrambled["folds"][0]
    assert original["folds"][1] != scrambled["folds"][1]


def test_held_out_sentences_do_not_leak_into_features(tmp_path):
    corpus = read_speech(write_corpus(tmp_path)).normalised()
    odd = np.repeat(corpus.sentence_halves == 1, 80)[:, None]
    scrambled = replace(corpus, articulation=np.where(odd, corpus.articulation[::-1], corpus.articulation))
    arguments = (corpus.folds[0].test, TrainingConfig(0, 7, 2, 1, 1), Weights(5))
    for half in (0, 1):
        original, changed = (
            TandemSystem(variant, "cca", SMALL_SETTINGS).evaluate_speakers(
                *arguments, HeldOutSentences(half, False)
            )
            for variant in (corpus, scrambled)
        )
        assert (original == changed) == (half == 1)
        assert original["ann"].frame_count == 320


def test_tuning_selects_window_width(tmp_path):
    corpus = read_speech(write_corpus(tmp_path)).normalised()
    row = speech_row(corpus, "cca", replace(SMALL_SETTINGS, width=(1, 7, 61)))
    assert {fold["width"] for fold in row["folds"]} <= {1, 7}


def test_window_encoders_start_at_linear_cca_and_train(tmp_path):
    corpus = read_speech(write_corpus(tmp_path)).normalised()
    dataset, lags = MultiViewDataset.from_inputs(corpus.audio, corpus.articulation), Lags(2, 2)
    embedding = make_window_encoders(dataset, lags, 2, 0)[0].eval()(torch.tensor(lags.apply(corpus.audio)))
    linear = coview.LinearCCA(2, preprocess=lags).fit(dataset).transform(corpus.audio)
    np.testing.assert_allclose(compute_pearson(embedding.detach().numpy(), linear), 1, atol=1e-5)
    settings = replace(SMALL_SETTINGS, candidates=get_preset_settings("dccae").candidates)
    assert speech_row(replace(corpus, sentence_halves=None), "dccae", settings)["phone_error"] < 15


def test_command_prints_tables_and_resumes(tmp_path, capsys):
    write_corpus(tmp_path / "data")
    command = ["reproduce", "speech", "--data-dir", str(tmp_path / "data"), "-o", str(tmp_path / "out")]
    assert main([*command, "--bigram", "--only", "mfcc"]) == 0
    capsys.readouterr()
    assert main([*command, "--bigram", "--only", "mfcc", "--only", "cca"]) == 0
    out, err = capsys.readouterr()
    rows = json.loads((tmp_path / "out" / "speech-quick-bigram-seed0.json").read_text())["rows"]
    lines = [line.split() for line in out.splitlines()]
    assert lines[0][3:7] == ["ann", "bo", "cy", "overall"]
    assert lines[2][4:] == [f"{rows['cca']['phone_error']:.1f}", "26.7"]
    assert lines[5][4] == f"{rows['mfcc']['frame_error']:.1f}"
    assert lines[9][1] == f"{rows['mfcc']['new_sentences']['features']['phone_error']:.1f}"
    assert "LinearCCA..." in err
    assert "MFCC..." not in err

    write_corpus(tmp_path / "data", seed=1)
    assert main([*command, "--bigram", "--only", "mfcc"]) == 1
    assert "another -o" in capsys.readouterr().err


def test_extra_parameters_reach_the_estimator(tmp_path):
    directory = write_corpus(tmp_path / "data")
    with pytest.raises(ValueError, match="no parameter 'rank'"):
        run_speech(tmp_path, directory, only=["cca"], params={"rank": 5})
    with pytest.raises(ValueError, match="activation"):
        run_speech(tmp_path, directory, only=["dcca"], params={"activation": "none"})


def test_xrmb_style_folds_fit_the_features_once(tmp_path, monkeypatch):
    fits = []
    fit = coview.LinearCCA.fit

    def record_fit(*args, **kwargs):
        fits.append(set(kwargs))
        return fit(*args, **kwargs)

    monkeypatch.setattr(coview.LinearCCA, "fit", record_fit)
    corpus = replace(read_speech(write_corpus(tmp_path)).normalised(), sentence_halves=None)
    tuning = SpeakerSplit(("ann",), ("ann",), ("bo",), validation_speakers=("bo",))
    fold = SpeakerFold(tuning, tuning._replace(decoded_speakers=("cy",)))
    row = speech_row(replace(corpus, folds=(fold,)), "cca", SMALL_SETTINGS)
    assert fits == [{"X_val"}]
    assert row["speakers"]["cy"]["phone_error"] < 10
