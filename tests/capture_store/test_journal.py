from hypothesis import given
from hypothesis import strategies as st

from tokentape.capture_store.ingest.journal import Journal, frame, open_segment, parse

ENTRIES = [b"first", b"", b"third" * 20]
DATA = b"".join(map(frame, ENTRIES))


def test_a_tail_torn_at_any_byte_costs_only_the_unfinished_entry():
    whole = len(frame(ENTRIES[0]) + frame(ENTRIES[1]))

    for end in range(whole, len(DATA)):
        assert parse(DATA[:end]) == (ENTRIES[:2], False)


def test_a_flipped_byte_costs_one_entry_and_is_noticed():
    for position in range(len(DATA)):
        damaged = bytearray(DATA)
        damaged[position] ^= 0x40

        entries, is_damaged = parse(bytes(damaged))

        assert is_damaged
        assert len(entries) == 2
        assert set(entries) < set(ENTRIES)


@given(st.binary(min_size=16), st.binary(min_size=16))
def test_entries_are_found_between_any_garbage(before, after):
    assert parse(before + DATA + after) == (ENTRIES, True)


def test_a_segment_in_use_can_be_read_but_not_taken(tmp_path):
    journal = Journal(tmp_path)
    journal.append(b"entry")
    (path,) = journal.paths()

    with open_segment(path, even_if_in_use=True) as segment:
        assert (segment.entries, segment.is_ours) == ([b"entry"], False)
    journal.seal()
    with open_segment(path, even_if_in_use=False) as segment:
        assert segment.is_ours
