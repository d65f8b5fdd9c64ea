"""The challenge's score of a segmentation, and a score of its uncertainty."""

import numpy as np
from numpy.typing import ArrayLike
from scipy.stats import rankdata


def compute_matthews_correlation(predicted: ArrayLike, truth: ArrayLike) -> float:
    """The Matthews correlation coefficient, which is Pearson's for two binary images."""
    return float(np.corrcoef(np.ravel(predicted), np.ravel(truth))[0, 1])


def compute_auroc(uncertainty: ArrayLike, is_misclassified: ArrayLike) -> float:
    """P(a misclassified pixel is more uncertain than a correct one), where ties count half."""
    ranks = rankdata(np.ravel(uncertainty))
    is_wrong = np.ravel(is_misclassified)
    error_count = int(is_wrong.sum())
    return float((ranks[is_wrong].mean() - (error_count + 1) / 2) / (len(ranks) - error_count))
