"""`explain` on files and on its standard input. The lines written here are synthetic."""

import gzip
import json

SHM = "h:1:1 [0] misc/shmutils.cc:72 NCCL WARN Error: failed to extend /dev/shm/nccl-Ab12 to 9637892 bytes"
HEALTHY = """h:1:1 [0] NCCL INFO NET/Plugin : No plugin found (libnccl-net.so), using internal implementation
h:1:1 [0] NCCL INFO NET/IB : No device found.
h:1:1 [0] NCCL INFO Using network Socket
[W] [c10d] The IPv6 network addresses of (node, 29500) cannot be retrieved (gai error: -2 - Name or service not known).
[W] Guessing device ID based on global rank.
h:1:1 [0] NCCL INFO comm 0x1 rank 0 nranks 2 - Init COMPLETE
"""


def test_the_command_reads_files_and_stdin(cli):
    (cli.folder / "job.log.gz").write_bytes(gzip.compress(f"{HEALTHY}{SHM}\n".encode()))
    result = cli("explain", "job.log.gz", "--json")
    (cause,) = result.json["causes"]
    assert (cause["id"], cause["confidence"], cause["evidence"]) == (
        "shm-too-small",
        "definite",
        [f"job.log.gz:7: {SHM}"],
    )
    assert (result.code, "--shm-size" in cause["remedy"]) == (1, True)
    piped = cli.start("explain", "--json", stdin=True)
    assert (json.loads(piped.communicate(HEALTHY)[0]), piped.returncode) == ({"causes": []}, 0)
    assert cli("explain", "absent.log").code == 2
