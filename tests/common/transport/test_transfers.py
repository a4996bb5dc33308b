import copy

import numpy as np
import pytest
import torch
from flwr.app import Array, ArrayRecord, RecordDict
from hypothesis import given
from hypothesis import strategies as st

from umbel.common.errors import PayloadError
from umbel.common.protocol.arrays import to_record, to_tensors
from umbel.common.transport import wire
from umbel.common.transport import wire_pb2 as pb
from umbel.common.transport.spool import FileSpool, MemorySpool, Spools
from umbel.common.transport.transfers import LEAST_WINDOW, Receiver, Sender

CONFIRMS = pb.Hello(confirms=True)


def message(size, message_id=1):
    return wire.RawMessage(message_id, b"head", [bytes(size - 4)])


def taken(sender):
    return as_protobuf(iter(sender.take, None))


def as_protobuf(frames):
    return [pb.Frame.FromString(wire.serialise(frame)) for frame in frames]


def size_of(frames):
    return sum(len(frame.data) for frame in frames)


def test_little_is_under_way_until_it_is_confirmed_and_a_fast_link_gets_full_frames():
    sender = Sender(CONFIRMS)
    sender.put(message(2**26))
    sent, largest = size_of(taken(sender)), 0
    assert sent == LEAST_WINDOW
    while sent < 2**26:
        sender.note(pb.Frame(received=sent), 0)
        frames = taken(sender)
        assert 0 < size_of(frames) <= 2 * sent
        sent, largest = sent + size_of(frames), max(largest, len(frames[0].data))
    assert largest == wire.CHUNK_SIZE


def test_full_frames_are_confirmed_in_fours_and_never_waited_for_in_vain():
    sender, receiver, sizes, reports = Sender(CONFIRMS), Sender(CONFIRMS), [], 0
    sender.put(raw := message(2**26))
    while sum(sizes) < raw.start.size:
        (frame,) = as_protobuf([sender.take()])
        sizes.append(len(frame.data))
        receiver.note(frame, sizes[-1])
        if report := receiver.take():
            sender.note(report, 0)
            reports += sizes[-1] == wire.CHUNK_SIZE
        elif sizes.count(wire.CHUNK_SIZE) == 42:
            # After a long silence the window is small, and two full frames are unconfirmed.
            sender._confirmed_at -= 3600
    assert sizes.count(wire.CHUNK_SIZE) > 42
    assert 10 <= reports <= sizes.count(wire.CHUNK_SIZE) // 4


def test_an_array_that_is_joined_late_equals_the_one_that_was_sent():
    arrays = ArrayRecord({"w": Array(np.arange(300_000.0))})
    raw, receiver = wire.pack_reply("train", RecordDict({"arrays": arrays}), 1), Receiver()
    receiver.begin(raw.start, lambda: Spools().new(raw.start.size))
    *_, whole = (receiver.add(memoryview(frame.data)) for frame in as_protobuf(raw.frames()))
    found = whole.open(0, is_reply=True).content["arrays"]["w"]
    assert found.object_id == arrays["w"].object_id
    assert Array.inflate(found.deflate(), found.children) == found
    assert found == arrays["w"] == copy.deepcopy(found)
    assert arrays["w"] == found != Array(np.arange(300_000.0) + 1)


def test_an_end_that_does_not_confirm_gets_all_at_once_and_no_confirmations():
    sender, raw = Sender(pb.Hello()), message(3 * wire.CHUNK_SIZE)
    sender.note(pb.Frame(), LEAST_WINDOW)
    sender.put(raw)
    assert taken(sender) == as_protobuf(raw.frames())


def test_a_full_window_holds_back_neither_confirmations_nor_what_follows_a_dropped_message():
    sender = Sender(CONFIRMS)
    sender.put(message(2**20))
    sender.put(pb.Frame(cancel=1))
    taken(sender)
    sender.note(pb.Frame(), LEAST_WINDOW)
    assert taken(sender) == [pb.Frame(received=LEAST_WINDOW)]
    sender.drop(1)
    assert taken(sender) == [pb.Frame(cancel=1)]


@given(st.lists(st.binary(max_size=9), max_size=5), st.integers(1, 7), st.integers(1, 3))
def test_a_message_that_breaks_anywhere_arrives_whole(arrays, frame_size, frames_a_link):
    raw, receiver, whole = wire.RawMessage(1, b"head", arrays), Receiver(), None
    while whole is None:
        offset = receiver.partial.size if receiver.partial else 0
        for frame in as_protobuf(raw.frames(offset, lambda: frame_size))[:frames_a_link]:
            if frame.HasField("start"):
                receiver.begin(frame.start, MemorySpool)
            whole = receiver.add(memoryview(frame.data))
    assert whole.spool.read(raw.start.size) == b"head" + b"".join(arrays)


@pytest.mark.parametrize(
    ("partial", "offsets"),
    [((1, 40), [40, 0]), ((2, 40), [0, 0]), ((1, 100), [0, 0]), ((1, 2**64 - 1), [0, 0])],
)
def test_only_the_first_message_goes_on_and_only_from_inside_itself(partial, offsets):
    sender = Sender(pb.Hello(partial=pb.Partial(id=partial[0], size=partial[1])))
    sender.put(message(100, 1))
    sender.put(message(100, 2))
    assert [frame.start.offset for frame in taken(sender)] == offsets


@pytest.mark.parametrize(
    "change", [{"id": 2}, {"size": 2**40}, {"header_size": 5}, {"offset": 9}, {"offset": 11}]
)
def test_a_message_cannot_go_on_as_another_or_from_elsewhere(change):
    receiver, fields = Receiver(), {"id": 1, "header_size": 4, "size": 100}
    receiver.begin(pb.Start(**fields), MemorySpool)
    receiver.add(bytes(10))
    with pytest.raises(PayloadError, match="where it did not stop"):
        receiver.begin(pb.Start(**fields | {"offset": 10} | change), MemorySpool)


@pytest.mark.parametrize("received", [0, 50, 101])
def test_only_bytes_under_way_can_be_confirmed(received):
    sender = Sender(CONFIRMS)
    sender.put(message(100))
    taken(sender)
    sender.note(pb.Frame(received=50), 0)
    with pytest.raises(PayloadError, match="not under way"):
        sender.note(pb.Frame(received=received), 0)


@pytest.mark.parametrize("size", [0, 1, 127, 128, 2**14 - 1, 2**14, 2**20])
def test_a_chunk_is_protobufs_frame_of_that_data(size):
    data = bytes(range(256)) * (size // 256) + bytes(size % 256)
    raw = wire.serialise(wire.Chunk([memoryview(data)[:1], memoryview(data)[1:]]))
    assert pb.Frame.FromString(raw) == pb.Frame(data=data)
    assert wire.parse(raw) == (pb.Frame(), data)
    frame, found = wire.parse(raw + pb.Frame(progress=True).SerializeToString())
    assert (frame.progress, found) == (True, data)


def test_replies_wait_in_files_once_memory_holds_its_share():
    spools = Spools()
    first = spools.new(2**28 - 10)
    assert [type(each) for each in (first, spools.new(2**20), spools.new(100))] == [
        MemorySpool,
        FileSpool,
        MemorySpool,
    ]
    del first
    assert isinstance(spools.new(2**20), MemorySpool)


@pytest.mark.parametrize("most", [0, 2**28])
def test_a_message_in_a_file_gives_its_arrays_as_often_as_asked(monkeypatch, tmp_path, most):
    monkeypatch.setattr("umbel.common.transport.spool._MOST_IN_MEMORY", most)
    tensors = {"a": torch.arange(5.0), "b": torch.ones(2, 3)}
    raw = wire.pack_reply("train", RecordDict({"arrays": to_record(tensors)}), 1)
    incoming = wire.IncomingMessage(raw.start, FileSpool(str(tmp_path)))
    assert incoming.add(memoryview(b"".join([raw.header, *raw.arrays])))
    record = incoming.open(0, is_reply=True).content["arrays"]
    del incoming
    assert record["b"].numpy().tolist() == tensors["b"].tolist()
    for each in (record, copy.deepcopy(record)):
        torch.testing.assert_close(to_tensors(each), tensors)
