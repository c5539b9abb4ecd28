import json
import math
from collections import Counter

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import flox
from flox.core.metrics import auc as auc_module
from flox.core.metrics.auc import BINS, auc

pytestmark = pytest.mark.filterwarnings("error")

SCORES = {
    "ordinary": lambda noise: noise,
    "saturated": lambda noise: 60 + 5 * noise,
    "huge": lambda noise: 1e30 * noise,
    "crowded": lambda noise: 1e-9 * noise,
    "tied": np.round,
    "infinite": lambda noise: np.where(abs(noise) > 1, np.sign(noise) * np.inf, noise),
}


def counts_of(logits, labels):
    histogram = flox.LogitHistogram()
    histogram.add(logits, labels)
    return histogram.counts()


def rows(count, kind="ordinary", positive_share=0.3):
    rng = np.random.default_rng(count)
    labels = rng.random(count) < positive_share
    return SCORES[kind](rng.normal(size=count) + labels).astype(np.float32), labels


def expected(logits, labels):
    return roc_auc_score(labels, np.nan_to_num(logits).astype(float))


@pytest.mark.parametrize("kind", SCORES)
@pytest.mark.parametrize(("count", "positive_share"), [(40, 0.3), (60_000, 0.3), (60_000, 0.001)])
def test_counts_summed_over_sites_give_scikit_learns_auc(kind, count, positive_share):
    logits, labels = rows(count, kind, positive_share)
    by_label_and_score = np.lexsort((logits, labels))
    for order in (np.arange(count), by_label_and_score):
        total = Counter()
        for site in np.split(order, [3, count // 2]):
            total.update(json.loads(json.dumps(counts_of(logits[site], labels[site]))))
        assert total.total() == count
        tolerance = 1 / BINS if count > BINS else 1e-12
        assert auc(total)["auc"] == pytest.approx(expected(logits, labels), abs=tolerance)


def test_the_batch_size_does_not_change_the_counts():
    logits, labels = rows(20_000)
    histogram = flox.LogitHistogram()
    for batch in np.array_split(np.arange(20_000), 77):
        histogram.add(logits[batch, None], labels[batch])
    assert histogram.counts() == counts_of(logits, labels)


def test_more_rows_than_the_buffer_holds(monkeypatch):
    monkeypatch.setattr(auc_module, "_BUFFERED", 40_000)
    logits, labels = rows(300_000)
    histogram = flox.LogitHistogram()
    for batch in np.array_split(np.argsort(logits), 50):
        histogram.add(logits[batch], labels[batch])
    counts = histogram.counts()
    assert len(json.dumps(counts)) < 500_000
    assert auc(counts)["auc"] == pytest.approx(expected(logits, labels), abs=0.0005)


def test_one_class_has_no_auc():
    assert auc(counts_of([1, 2], [0, 0])) == auc({}) == {}


@pytest.mark.parametrize("count", [10, 30_000])
def test_one_nan_shows(count):
    logits, labels = rows(count)
    logits[3] = np.nan
    assert math.isnan(auc(counts_of(logits, labels))["auc"])


@pytest.mark.parametrize(
    ("labels", "message"), [([1, 2], "labelled 0 and 1"), ([0, 1, 1], "one score for each label")]
)
def test_labels_that_do_not_fit_are_refused(labels, message):
    with pytest.raises(flox.FloxError, match=message):
        counts_of([0.1, 0.2], labels)
