"""A pytest plugin: how the tests are spread over processes, and what those are spared."""

import gc
import os
import shutil
import tempfile

import pytest

_MEMORY = "/dev/shm"
_ROOM = 8 << 30
_SHARING_FOLDERS = ("tokenization", "viewer")
_SLOWEST_FOLDERS = (*_SHARING_FOLDERS, "faults", "app", "export", "deploy")

# Otherwise each process that imports numpy starts threads that spin, though nothing uses them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# The heap is mostly modules and vocabularies, which a collection walks in vain.
gc.set_threshold(100_000, 20, 20)


def pytest_configure(config):
    """Keep temporary files in memory if there is room, so that no commit waits for a disk."""
    is_default_run = config.option.markexpr.startswith("not live")
    has_room = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > _ROOM
    if is_default_run and has_room and "TMPDIR" not in os.environ:
        os.environ["TMPDIR"] = tempfile.tempdir = _MEMORY


@pytest.hookimpl(wrapper=True)
def pytest_xdist_auto_num_workers():
    """One more than there are cores, since some tests mostly wait for a server."""
    return (yield) + 1


def pytest_collection_modifyitems(items):
    """Keep tests that share servers or vocabularies in one process, and begin with the slowest."""
    for item in items:
        folder = item.path.parent.name
        group = folder if folder in _SHARING_FOLDERS else f"{folder}-{item.path.stem}"
        item.add_marker(pytest.mark.xdist_group(group))
    ranks = {folder: rank for rank, folder in enumerate(_SLOWEST_FOLDERS)}
    items.sort(key=lambda item: ranks.get(item.path.parent.name, len(ranks)))


def pytest_collection_finish():
    gc.freeze()
