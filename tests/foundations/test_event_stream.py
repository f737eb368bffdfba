"""Server-sent events read the same however they are cut into pieces."""

import random

import pytest

import opencode_tools as tools


def events(*chunks):
    stream = tools.EventStream()
    return [data for chunk in chunks for data in stream.feed(chunk)]


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize(
    ("wire", "expected"),
    [
        (b"data: a\n\ndata:b\n\n", ["a", "b"]),
        (b"data: a\ndata\ndata:  b\n\n", ["a\n\n b"]),
        (b": keep-alive\n\nevent: x\nid: 1\nretry: 5\ndata: a\n\n", ["a"]),
        (b"data:\n\n\n\ndatabase: x\n\n", []),
        ("\ufeffdata: é\u2028日\n\n".encode(), ["é\u2028日"]),
        (b"data: a\n\ndata: unfinished\n", ["a"]),
    ],
)
def test_the_format_whole_and_byte_by_byte(wire, expected, newline):
    wire = wire.replace(b"\n", newline)
    assert events(wire) == expected
    assert events(*(bytes([byte]) for byte in wire)) == expected


def test_random_bytes_read_the_same_in_any_pieces():
    chance, seen = random.Random(1), 0
    pieces = [b"data:", b"data: x", b"\n", b"\n", b"\r", b"\r\n", b":", b" ", b"\xff", "é".encode(), b"\0", b"\x0c"]
    for _ in range(5000):
        wire = b"".join(chance.choices(pieces, k=20))
        cuts = [0, *sorted(chance.choices(range(len(wire)), k=6)), len(wire)]
        assert events(*(wire[start:end] for start, end in zip(cuts, cuts[1:]))) == events(wire), wire
        seen += len(events(wire))
    assert seen > 1000


@pytest.mark.parametrize("chunk", [b"x" * 65536, b"data: " + b"x" * 65536 + b"\n"], ids=["one line", "many lines"])
def test_an_endless_event_is_refused(chunk):
    with pytest.raises(tools.FormatProblem, match="larger than"):
        events(*[chunk] * 600)


def test_the_limit_is_for_one_event_and_not_for_the_stream():
    assert len(events(*[b"data: " + b"x" * 65536 + b"\n\n"] * 600)) == 600


def test_time_is_linear_for_a_long_event_in_small_pieces():
    assert events(b"data: ", *[b"x" * 64] * 400_000, b"\n\n") == ["x" * 64 * 400_000]
