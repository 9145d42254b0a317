"""A bucket's lease, on a local file."""

import queue

from etils import epath

from jaxrl.storage import lock


def test_a_job_whose_lease_was_taken_stops_and_leaves_it_alone(tmp_path, monkeypatch):
    path, reasons = epath.Path(tmp_path / ".lock"), queue.SimpleQueue()

    def stop(reason):
        reasons.put(reason)
        raise RuntimeError("the real one does not return")

    monkeypatch.setattr(lock, "quit_now", stop)
    monkeypatch.setattr(lock, "RENEWAL_SECONDS", 0.5)
    with lock._lease(path):
        path.write_text("other 1")
        assert "another job has taken it" in reasons.get(timeout=30)
    assert path.read_text() == "other 1"
