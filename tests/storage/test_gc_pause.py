import gc

import pytest

from stepscope_storage.gc_pause import gc_paused


def test_the_outermost_pause_resumes_the_collector_even_after_a_fault():
    with pytest.raises(KeyError), gc_paused():
        with gc_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
