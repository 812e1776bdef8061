"""Short ways into the store, which only tests need."""

from tokentape.capture_store.database import Write
from tokentape.capture_store.encoding.codec import capture_of, capture_sections
from tokentape.capture_store.encoding.sections import pack, unpack
from tokentape.capture_store.trajectories import delete_trajectories, find_row
from tokentape.model.capture import Capture


def encode_capture(capture: Capture) -> bytes:
    """Return a journal entry that has no base."""
    return pack(capture_sections(capture))


def decode_capture(entry: bytes) -> Capture:
    return capture_of(unpack(entry))


def delete_trajectory(write: Write, name: str) -> bool:
    """Delete by id or alias, and return whether there was such a trajectory."""
    if row := find_row(write.connection, name):
        delete_trajectories(write, [row.id])
    return row is not None
