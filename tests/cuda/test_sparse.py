"""The compiled GPU programs for `Rows`."""

import numpy as np

from benchmarks.cuda import target
from gradxform.numerics import rows


def test_duplicates_are_added_without_a_scatter_and_its_atomics():
    batch = target.place((np.zeros(4096, np.int32), np.zeros((4096, 64), np.float32)))
    program = target.compile_for(lambda *batch: rows.merged(*batch, 10**6), *batch)
    assert " scatter(" not in program.as_text()
