"""An S3 server of the tests' own: SeaweedFS, on loopback."""

import json
import shutil
import socket
import subprocess
from contextlib import ExitStack, contextmanager

from pyarrow import fs

from tests.support import ROOT
from tests.support.needs import unavailable
from tests.support.servers import wait_until

BUCKET, REGION, KEY, SECRET = "exports", "test-region", "made-up-key", "made-up-secret"

_INSTALLED = ROOT / "build" / "seaweedfs" / "bin"
_PORTS = [f"{p}.port{k}" for p in ("s3", "master", "volume", "filer") for k in ("", ".grpc")]


def environ_for(url):
    """Everything is explicit, so that no default of the SDK leads to another host."""
    return {
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_REGION": REGION,
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
    }


def client(url):
    credentials = {"access_key": KEY, "secret_key": SECRET, "region": REGION}
    options = {"allow_bucket_creation": True, "connect_timeout": 90, "request_timeout": 90}
    return fs.S3FileSystem(endpoint_override=url, **credentials, **options)


@contextmanager
def serving(folder):
    """Yield the address of a server that has no bucket yet."""
    weed = shutil.which("weed") or shutil.which("weed", path=_INSTALLED)
    if weed is None:
        unavailable("SeaweedFS is not installed: `weed` was not found. .ci/run shows how to get it")
    with ExitStack() as stack:
        probes = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in _PORTS]
        ports = {name: probe.getsockname()[1] for name, probe in zip(_PORTS, probes, strict=True)}
    user = {"name": "tests", "credentials": [{"accessKey": KEY, "secretKey": SECRET}]}
    identities = [user | {"actions": ["Admin", "Read", "Write", "List"]}]
    (folder / "s3.json").write_text(json.dumps({"identities": identities}))
    command = [
        *(weed, "-logtostderr", "server", "-dir=.", "-ip=127.0.0.1", "-ip.bind=127.0.0.1"),
        *("-s3", "-s3.config=s3.json", "-s3.port.iceberg=0", "-master.telemetry=false"),
        *("-s3.localSocket=s3.sock", "-filer.localSocket=filer.sock", "-master.peers=none"),
        *("-volume.max=32", "-master.volumeSizeLimitMB=64", "-volume.minFreeSpace=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    log = folder / "log"
    with log.open("w") as output:
        process = subprocess.Popen(command, cwd=folder, env={}, stdout=output, stderr=output)

    def is_listening():
        assert process.poll() is None, log.read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", ports["s3.port"])) == 0

    try:
        wait_until(is_listening)
        yield f"http://127.0.0.1:{ports['s3.port']}"
    finally:
        process.kill()
        process.wait()
