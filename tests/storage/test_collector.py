import gc

import pytest

from stepscope_storage.collector import collector_paused


def test_the_outermost_pause_resumes_the_collector_even_after_a_fault():
    with pytest.raises(KeyError), collector_paused():
        with collector_paused():
            pass
        assert not gc.isenabled()
        raise KeyError
    assert gc.isenabled()
