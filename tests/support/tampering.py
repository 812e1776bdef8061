"""A copy of a store in which one id is another."""

import json

from tests.support.servers import run


def with_one_id_changed(tape, folder, field, position):
    """Return the data folder of a copy of the first trajectory."""
    trajectory = tape.api("/records", format="exchanges")["data"][0]
    trajectory["exchanges"][-1]["generations"][0][field][position] += 1
    (path := folder / "changed.jsonl").write_text(json.dumps(trajectory))
    imported = run("import", path, "--data-dir", folder / "changed")
    assert imported.returncode == 0, imported.stderr
    return folder / "changed"
