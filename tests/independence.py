"""A test of independence for samples of noise."""

import numpy as np
from scipy import stats


def assert_independent(a, b):
    """No correlation at any lag, in the values or in their sizes."""
    for transform in (np.asarray, np.abs):
        x, y = (stats.zscore(transform(np.float64(z).ravel())) for z in (a, b))
        correlation = np.fft.irfft(np.fft.rfft(x) * np.fft.rfft(y).conj()) / x.size
        assert np.abs(correlation[int(a is b) :]).max() < 6 / np.sqrt(x.size)
