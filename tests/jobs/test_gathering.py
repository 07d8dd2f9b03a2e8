import pytest

from mixfeed.batch import read_stream_response
from mixfeed_server.jobs import gathering
from mixfeed_server.jobs.parcel import Parcel
from mixfeed_server.rpc.batch_encoding import encode_stream_response
from tests.jobs.helpers import batch, create


@pytest.mark.parametrize(("most_bytes", "steps"), [(1, 1), (250, 2), (2**25, 9)])
def test_a_read_of_large_records_has_fewer_steps(replica, monkeypatch, most_bytes, steps):
    monkeypatch.setattr(gathering, "_MOST_BYTES_OF_SEVERAL", most_bytes)
    read = create(jobs := replica()).engine.read(range(9), 0, 1)
    sent = [each.digest for each, _ in read_stream_response(encode_stream_response(read))]
    assert sent == [batch(jobs, step).digest for step in range(steps)]


@pytest.mark.parametrize("is_held", [False, True])
@pytest.mark.parametrize("ending", [b"", b"z" * 999])
def test_a_parcel_is_wrapped_whether_or_not_its_contents_are_held(is_held, ending):
    parcel = Parcel(3, 1)
    contents = parcel.contents()
    contents[:] = list(b"abc")
    if not is_held:
        del contents
    assert parcel.wrapped(b"12345678", ending) == b"12345678abc" + ending
