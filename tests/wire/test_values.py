"""What a payload keeps of the value that it was made from."""

import pickle

import pytest

from asyncdag._wire.payloads import LARGE
from asyncdag._wire.values import ValuePickler, decode

pytestmark = pytest.mark.both_forms


@pytest.mark.parametrize("in_band", [False, True])
@pytest.mark.parametrize("code", ["B", "d"])
def test_a_payload_holds_no_export_of_a_memoryview(in_band, code):
    """Before Python 3.12.7, collecting a view together with an export of it crashes the process."""
    data = bytearray(range(256)) * (LARGE // 128)
    view = memoryview(data).cast(code)
    payload = ValuePickler().encode([pickle.PickleBuffer(view)], in_band)
    view.release()  # This raises if there is an export.
    assert bytes(decode(payload)[0]) == data
