from concurrent.futures import Future

import pytest

from bimpala.dual.recording.shards import Writer


def test_closing_still_waits_for_a_write_after_a_wait_was_interrupted():
    class Slow(Future):
        waits = 0

        def result(self):
            self.waits += 1
            if self.waits == 1:
                raise KeyboardInterrupt

        exception = result

    writer = Writer(None, 0)
    job = writer._job = Slow()
    with pytest.raises(KeyboardInterrupt):
        writer.wait()
    writer.close()
    assert job.waits == 2
