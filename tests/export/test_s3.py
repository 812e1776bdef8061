import itertools
from collections import Counter

import numpy as np
import pytest
import yaml
from pyarrow import fs

from tests.support import killing, s3
from tests.support.draws import A, B, draw
from tests.support.exports import latest, manifest_of, rows_of, runs_in
from tests.support.week import add, everything_in, leaked, week


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with s3.serving(tmp_path_factory.mktemp("s3")) as url, pytest.MonkeyPatch.context() as patch:
        for name, value in s3.environ_for(url).items():
            patch.setenv(name, value)
        client = s3.client(url)
        client.create_dir(s3.BUCKET)
        yield fs.SubTreeFileSystem(s3.BUCKET, client)


def download(bucket, prefix, folder):
    folder.mkdir()
    for info in bucket.get_file_info(fs.FileSelector(prefix, allow_not_found=True, recursive=True)):
        if info.is_file:
            path = folder / info.path.removeprefix(f"{prefix}/")
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(bucket.open_input_file(info.path).read())
    return folder


def test_a_cursor_exports_to_s3(sqlite_store, bucket, tmp_path, capsys):
    nightly = ["export", f"s3://{s3.BUCKET}/some/prefix/", "--cursor=nightly"]
    sqlite_store.add("a", draw(*A))
    sqlite_store.add("b", draw(*A))

    sqlite_store.command(*nightly)
    assert "Nothing is new" in sqlite_store.command(*nightly)
    sqlite_store.add("a", draw(*B))
    sqlite_store.command(*nightly)

    copy = download(bucket, "some/prefix", tmp_path / "copy")
    assert sorted(len(rows_of(folder)) for folder in copy.iterdir()) == [1, 2]
    assert [len(row["token_ids"]) for row in latest(copy)] == [11, 6]
    sqlite_store.command(*nightly[:2])
    assert "also holds 2 earlier exports" in capsys.readouterr().err


def test_a_cleaned_export_arrives_with_its_card(sqlite_store, bucket, tmp_path):
    add(sqlite_store, *(tickets := list(week(6))))
    options = ["--format=trl-sft", "--sensitive=redact", "--eval-fraction=0.5", "--cursor=nightly"]

    sqlite_store.command("export", f"s3://{s3.BUCKET}/cleaned", *options)

    (folder,) = download(bucket, "cleaned", tmp_path / "copy").iterdir()
    (config,) = yaml.safe_load((folder / "README.md").read_text().split("---\n")[1])["configs"]
    named = [name for split in config["data_files"] for name in split["path"]]
    assert named == [shard["name"] for shard in manifest_of(folder)["shards"]]
    assert len(rows_of(folder)) == 12
    assert leaked(tickets, everything_in(folder)) == []


def test_a_shard_that_needs_several_upload_parts_arrives_whole(sqlite_store, bucket, tmp_path):
    text = np.random.default_rng(0).bytes(6 << 20).hex()
    sqlite_store.add("a", draw(*A, request={"note": text}))

    sqlite_store.command("export", f"s3://{s3.BUCKET}/large", "--format=exchanges")

    (folder,) = download(bucket, "large", tmp_path / "copy").iterdir()
    assert rows_of(folder)[0]["exchanges"][0]["request"] == {"note": text}


def test_a_wrong_key_fails_and_leaves_the_cursor_free(sqlite_store, bucket, monkeypatch):
    sqlite_store.add("a", draw(*A))
    nightly = ["export", f"s3://{s3.BUCKET}/refused", "--cursor=nightly"]

    with monkeypatch.context() as patch:
        patch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
        with pytest.raises(OSError, match="ACCESS_DENIED"):
            sqlite_store.command(*nightly)

    assert "Wrote 1 record" in sqlite_store.command(*nightly)


@pytest.mark.long
def test_a_kill_while_publishing_is_repaired_by_the_next_run(sqlite_store, bucket, tmp_path):
    sqlite_store.add("a", draw(*A))
    outcomes = Counter()

    for lines in itertools.count(0, 2):
        nightly = ["export", f"s3://{s3.BUCKET}/killed/{lines}", f"--cursor={lines}"]
        child = killing.start([*nightly, *sqlite_store.options], lines=lines, of="export/files.py")
        if not killing.was_killed(child):
            break
        left = download(bucket, f"killed/{lines}", tmp_path / f"left-{lines}")
        published = [len(rows_of(folder)) for folder in runs_in(left)]
        outcomes[len(published), len(list(left.glob("*/*.parquet")))] += 1

        sqlite_store.command(*nightly)

        (folder,) = download(bucket, f"killed/{lines}", tmp_path / f"after-{lines}").iterdir()
        assert len(rows_of(folder)) == 1

    assert outcomes.keys() == {(0, 0), (0, 1), (1, 1)}
