"""Every message comes off the wire as it went on, with or without large buffers beside it."""

import marshal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from asyncdag._transport.shm.attacher import Attacher
from asyncdag._transport.shm.detacher import Detacher
from asyncdag._wire import messages
from asyncdag._wire.frames import ATTACHED, FrameParser
from asyncdag._wire.manifests import Manifest, group_by_size
from asyncdag._wire.messages import KINDS, SKIP, TYPES, Connect, Put
from asyncdag._wire.payloads import LARGE, BufferPayload

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

SAMPLES = {
    "int": [2**62 - 1, -1],
    "str": ["naïve"],
    "bytes": [b"\0\xff"],
    "bool": [True, False],
    "tuple[str, int]": [("owner", 1)],
    "Replicas": [(0, 8), ()],
    "Packed": [(1, 2, "owner", 3, b"via", -1, 0)],
    "list[int]": [[1, 2], []],
    "list[tuple[int, int]]": [[(1, 2)], []],
    "tuple[tuple[int, int], ...]": [(), ((1, 2), (3, 4))],
    "dict[int, tuple[int, list[int]]]": [{1: (2, [3])}, {}],
    "Payload": [None, SKIP, True, 2**1000, 0.5, "text", b"bytes", (b"pickle",)],
    "None": [None],
}
"""For each annotation that a field may have."""


def annotations(cls):
    return [annotation.__forward_arg__ for annotation in cls.__annotations__.values()]


def examples(cls):
    choices = [[sample for name in text.split(" | ") for sample in SAMPLES[name]] for text in annotations(cls)]
    return [cls(*[some[index % len(some)] for some in choices]) for index in range(max(map(len, choices)))]


def carry_as_blobs(message):
    sender, receiver = Detacher(None, None, None, None), Attacher(None, None, None, None)
    frames = []
    parser = FrameParser(lambda *frame: frames.append(frame))
    parser.data += b"".join(sender.detach(KINDS[type(message)], message[:]))
    parser.parse()
    *blobs, (kind, _, body) = frames
    for blob in blobs:
        receiver.on_frame(*blob)
    message_kind, fields = marshal.loads(body)
    manifest = Manifest(*fields)
    receiver.announce(manifest)
    assert kind == ATTACHED
    return TYPES[message_kind](*receiver.attach(manifest))


def contents(field):
    if type(field) is not BufferPayload:
        return field
    return b"".join(field.chunks), [bytes(buffer) for buffer in field.buffers]


def test_every_message_that_is_defined_has_a_kind_of_its_own():
    defined = {cls for cls in vars(messages).values() if isinstance(cls, type) and issubclass(cls, tuple)}
    assert defined == set(TYPES) and [KINDS[cls] for cls in TYPES] == list(range(len(defined)))


@pytest.mark.parametrize("cls", TYPES)
def test_a_message_has_its_port_first_and_its_payloads_last(cls):
    assert cls._fields[0] == "port" and len(cls._fields) >= 2 and "Payload" not in annotations(cls)[:-2]


@pytest.mark.parametrize("cls", TYPES)
def test_a_message_comes_back_the_same(cls):
    for message in examples(cls):
        kind, fields = marshal.loads(marshal.dumps((KINDS[cls], message[:]), 2))
        assert TYPES[kind] is cls and repr(fields) == repr(tuple(message))


@pytest.mark.parametrize("cls", [cls for cls in TYPES if "Payload" in annotations(cls)])
@pytest.mark.parametrize("pickle_size", [10, LARGE])
def test_a_message_with_buffers_comes_back_the_same(cls, pickle_size):
    payloads = {
        name: BufferPayload([name.encode(), b"p" * pickle_size], [name.encode() * n for n in (LARGE + 1, 7, 300)], [])
        for name, text in zip(cls._fields, annotations(cls), strict=True)
        if text == "Payload"
    }
    message = examples(cls)[0]._replace(**payloads)
    received = carry_as_blobs(message)
    assert type(received) is cls and list(map(contents, received)) == list(map(contents, message))


def test_an_address_does_not_show_in_a_repr():
    assert "secret" not in repr(Connect(1, 2, b"secret"))
    assert "secret" not in repr(Put(1, 2, 3, 4, (), (4, 0, "owner", 4, b"secret", 0, 0), None, None))


@seeded
@given(st.lists(st.integers(1, 100) | st.integers(1, 2**33), max_size=60))
def test_each_buffer_is_in_one_region_and_pins_at_most_16_times_its_size(sizes):
    groups = group_by_size(sizes)
    assert sorted(index for group in groups for index in group) == list(range(len(sizes)))
    for group in groups:
        members = [sizes[index] for index in group]
        assert sum(members) <= 16 * min(members)


def test_buffers_of_like_size_share_regions():
    assert list(map(len, group_by_size([LARGE] * 40))) == [16, 16, 8]
    assert group_by_size([2**30, LARGE, 2**30, LARGE]) == [[1, 3], [0, 2]]
