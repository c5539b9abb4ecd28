import numpy as np
import pytest

from flox.core.metrics.confusion import MAX_COUNTED_CLASSES, Confusion, precision_recall_f1

pytestmark = pytest.mark.filterwarnings("error")


def counted(classes, predicted, labels, dtype=int):
    confusion = Confusion(classes)
    for part in np.array_split(np.arange(len(labels)), 2):
        confusion.add(np.array(predicted, dtype)[part], np.array(labels, dtype)[part])
    return confusion.counts()


@pytest.mark.parametrize("dtype", [int, bool, "u8", "f4"])
def test_two_classes_are_scored_by_the_second(dtype):
    counts = counted(2, [1, 1, 1, 0, 0, 0], [1, 1, 0, 1, 1, 0], dtype)
    assert counts == {
        "true_positives/0": 1,
        "true_positives/1": 2,
        "false_positives/0": 2,
        "false_positives/1": 1,
        "false_negatives/0": 1,
        "false_negatives/1": 2,
    }
    assert precision_recall_f1(counts) == pytest.approx(
        {"precision": 2 / 3, "recall": 2 / 4, "f1": 4 / 7}
    )


def test_more_classes_are_averaged_over_those_that_occur():
    # Class 2 is never predicted, and class 3 does not occur.
    assert precision_recall_f1(counted(4, [0, 0, 1, 1, 0], [0, 1, 1, 1, 2])) == pytest.approx(
        {"precision": (1 / 3 + 1 + 0) / 3, "recall": (1 + 2 / 3 + 0) / 3, "f1": (0.5 + 0.8 + 0) / 3}
    )


def test_a_ratio_of_nothing_is_zero():
    assert precision_recall_f1(counted(2, [0], [0])) == {"precision": 0, "recall": 0, "f1": 0}


def test_counts_without_a_class():
    counts = {"true_positives": 6, "false_positives": 2, "false_negatives": 4, "other": 9}
    assert precision_recall_f1(counts) == pytest.approx(
        {"precision": 0.75, "recall": 0.6, "f1": 2 / 3}
    )


def test_a_vocabulary_is_not_counted():
    assert counted(MAX_COUNTED_CLASSES + 1, [0], [0]) == {}
    assert precision_recall_f1({}) == {}
