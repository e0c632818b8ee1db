"""The references are from rliable 1.2.0, with 50,000 resamples for aggregates, else 10,000."""

import numpy as np
import pandas
import pytest

from jaxrl import ConfigError, stats

pytestmark = pytest.mark.filterwarnings("error")
X = np.array(
    [
        [0.73, 0.37, 0.42, 1.25, 0.59, 0.2, 2.1, 0.91, 0.85, 1.33],
        [1.06, 0.39, 0.9, 0.35, 0.78, 1.63, 0.87, 0.22, 1.86, 0.38],
        [0.43, 0.04, 0.6, 0.46, 0.38, 0.81, 0.66, 0.47, 1.05, 0.69],
        [1.59, 0.21, 0.38, 0.27, 1.16, 1.74, 0.2, 2.03, 0.69, 0.77],
    ]
).T
Y = np.array(
    [
        [0.37, 0.4, 0.14, 0.27, 0.82, 0.53, 0.2],
        [0.15, 0.35, 0.72, 0.04, 1.28, 0.45, 0.65],
        [0.76, 0.6, 0.44, 0.31, 0.9, 0.13, 0.49],
        [0.26, 0.56, 0.92, 0.47, 0.87, 0.31, 1.26],
    ]
).T


@pytest.mark.parametrize(
    ("statistic", "options", "expected"),
    [
        (stats.iqm, {}, (0.6725, 0.529, 0.8625)),
        (stats.mean, {}, (0.7955, 0.641, 0.95875)),
        (stats.median, {}, (0.8595, 0.615, 1.014)),
        (stats.optimality_gap, {}, (0.3495, 0.25975, 0.44125)),
        (stats.probability_of_improvement, {"baseline": Y}, (0.6464285714, 0.5125, 0.77142857)),
        (
            stats.performance_profile,
            {"thresholds": [0.25, 0.5, 1, 1.5]},
            ([0.875, 0.6, 0.275, 0.15], [0.775, 0.45, 0.15, 0.05], [0.975, 0.75, 0.425, 0.25]),
        ),
    ],
)
def test_agrees_with_rliable(statistic, options, expected):
    found = stats.interval(X, statistic, resamples=50_000, **options)
    np.testing.assert_allclose(found.estimate, expected[0], 1e-9)
    np.testing.assert_allclose(found[1:], expected[1:], atol=0.005)


def test_an_interval_of_few_seeds_is_widened_as_students_is():
    reach = 40 * 2.776 / 1.96 * (5 / 4) ** 0.5  # The bootstrap's own is 0 to 80.
    found = stats.interval([0, 0, 0, 100, 100], stats.mean)
    assert found == pytest.approx((40, 40 - reach, 40 + reach), abs=0.05)
    chance = stats.interval([1, 3, 4], stats.probability_of_improvement, baseline=[0, 2, 2])
    assert (chance.low >= 0, chance.high) == (True, 1)


def test_tasks_are_resampled_apart_and_your_own_statistic_gets_one_table():
    assert stats.interval(np.tile([0, 100], (5, 1)), stats.mean) == (50, 50, 50)
    ours, own = (stats.interval(X, f, resamples=300) for f in (stats.mean, lambda x: x.mean()))
    assert ours == pytest.approx(own)


def test_the_coverage_is_near_what_is_stated():
    random = np.random.default_rng(1)
    intervals = [stats.interval(random.normal(size=(10, 5)), resamples=500) for _ in range(400)]
    assert 0.89 < np.mean([low <= 0 <= high for _, low, high in intervals]) < 0.97


def test_values_worked_by_hand():
    assert stats.iqm([0, 1, 2, 100]) == 1.5
    assert stats.optimality_gap([0, 30, 500], target=100) == pytest.approx(170 / 3)
    assert stats.probability_of_improvement([1, 2], [2, 0]) == 0.625
    assert stats.normalize([[40, 1]], [-10, 0], [90, 4]).tolist() == [[0.5, 0.25]]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.interval(X[:1]), "one seed.*swapped"),
        (lambda: stats.probability_of_improvement(X, Y.T), "swapped"),
        (lambda: stats.normalize(X.T, [0] * 4, 1), "swapped"),
        (lambda: stats.iqm(pandas.DataFrame(X.T).rename_axis(columns="seed")), "must be the rows"),
        (lambda: stats.normalize(X, 1, 1), "must be above"),
        (lambda: stats.iqm(X[None]), r"has shape \(1, 10, 4\)"),
        (lambda: stats.iqm([]), "must be numbers"),
        (lambda: stats.iqm({"ppo": X}), "is dict"),
        (lambda: stats.mean([[1, 2], [3, np.nan]]), "nan at seed 1, task 1"),
        (lambda: stats.interval(X, confidence=95), "between 0 and 1"),
        (lambda: stats.interval(X, stats.probability_of_improvement), "missing.*baseline"),
        (lambda: stats.interval(X, baseline=Y), "iqm does not fit"),
    ],
)
def test_bad_scores_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()


def test_rows_that_differ_as_tasks_do_give_a_warning():
    scores = np.random.default_rng(0).normal(size=(8, 6)) + 20 * np.arange(6)
    stats.interval(scores)
    with pytest.warns(UserWarning, match="Are the axes swapped"):
        stats.interval(scores.T)


FRAME = pandas.DataFrame(X * [100, 1, 10, 1000], columns=list("abcd"))
TURNED = FRAME[list("dacb")]


def test_tasks_pair_by_label():
    chance = stats.probability_of_improvement
    assert chance(FRAME + FRAME.max(), TURNED) == 1
    assert chance(FRAME, TURNED) == 0.5
    assert stats.interval(FRAME, chance, baseline=TURNED, resamples=50) == stats.interval(
        FRAME.to_numpy(), chance, baseline=FRAME.to_numpy(), resamples=50
    )
    best = TURNED.max()
    for high in best, dict(best) | {"unused": 1}:
        assert stats.normalize(FRAME, 0, high).max(axis=0).tolist() == [1, 1, 1, 1]
    assert chance(stats.normalize(FRAME, 0, best), stats.normalize(TURNED, 0, best)) == 0.5
    assert stats.median([FRAME.iloc[0], TURNED.iloc[1]]) == stats.median(FRAME[:2])

    gap = (FRAME.max() - FRAME).to_numpy().mean()
    assert stats.optimality_gap(FRAME, best) == pytest.approx(gap)
    ours = stats.interval(FRAME, stats.optimality_gap, target=best, resamples=50)
    own = stats.interval(FRAME, lambda x: stats.optimality_gap(x, best), resamples=50)
    assert ours == pytest.approx(own)
    assert ours.low < gap < ours.high


def test_without_labels_on_both_sides_tasks_pair_by_position():
    for plain in FRAME.to_numpy(), pandas.DataFrame(FRAME.to_numpy()):
        assert stats.probability_of_improvement(FRAME, plain) == 0.5
        assert stats.normalize(plain, 0, FRAME.max()).max(axis=0).tolist() == [1, 1, 1, 1]


def test_masked_runs_are_left_out():
    scores = np.ma.masked_greater([[1, 1000], [1000, 10], [2, 20], [6, 1000]], 100)
    assert (stats.mean(scores), stats.iqm(scores), stats.median(scores)) == (7.8, 6, 9)
    assert stats.mean(list(scores)) == 7.8
    assert stats.optimality_gap(scores, 4) == 1
    assert stats.performance_profile(scores, [5]).tolist() == [0.6]
    assert stats.probability_of_improvement(scores, [[3, 15]]) == pytest.approx(5 / 12)
    assert stats.probability_of_improvement([[3, 15]], scores) == pytest.approx(7 / 12)
    assert stats.normalize(scores, 0, 10).tolist()[:2] == [[0.1, None], [None, 1]]
    for statistic in stats.mean, lambda x: x.mean():
        estimate, low, high = stats.interval(scores, statistic, confidence=0.999, resamples=1000)
        assert estimate == 7.8
        assert (estimate - low) / (high - estimate) == pytest.approx((7.8 - 4.6) / (11.6 - 7.8))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: stats.probability_of_improvement(FRAME, FRAME.add_suffix("2")), "'a2'.*'a'"),
        (lambda: stats.probability_of_improvement(FRAME, FRAME[list("aabc")]), "do not pair"),
        (lambda: stats.normalize(FRAME, 0, {"a": 1}), r"high has the tasks \['a'\]"),
        (lambda: stats.normalize(X, 0, dict(FRAME.max())), "scores do not name theirs"),
        (lambda: stats.normalize(X, FRAME.min(), TURNED.max()), "scores do not name theirs"),
        (lambda: stats.normalize(X, 0, np.ma.masked_equal([1, 2, 3, 4], 2)), "masked"),
        (lambda: stats.median(FRAME.T.rename_axis("task")), "must be the columns"),
        (lambda: stats.mean(FRAME.assign(seed=range(10))), "'seed', which is no task"),
        (lambda: stats.mean(np.ma.masked_equal([[1, 0], [2, 0]], 0)), "every seed of task 1"),
        (lambda: stats.performance_profile([1, 2], []), r"thresholds=\[\] must be"),
        (lambda: stats.performance_profile([1, 2], [np.nan]), "thresholds=.* must be"),
        (lambda: stats.optimality_gap(X, None), "target=None must be"),
        (lambda: stats.interval(X, seed=-1), "seed=-1 must be"),
        (lambda: stats.interval(X, confidence="high"), "confidence='high' must be"),
    ],
)
def test_labels_and_arguments_that_do_not_fit_are_named(call, message):
    with pytest.raises(ConfigError, match=message):
        call()
