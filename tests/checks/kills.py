"""Compare a table after 20 SIGKILLs and a full disk with an uninterrupted run. Needs root, to mount a small disk."""

import json
import random
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support import read_model_bytes, start_cli, wait_for_json

KILL_COUNT = 20
TABLE = ["table", 1, "--profile", "demo", "--tasks", "Hand:Print,Print:Hand", "--json", *sys.argv[1:], "--workdir"]
# Demo jobs are shorter than the checkpoint interval, so the clock runs 25 times faster.
FAST_CLOCK = "import time; clock = time.monotonic; time.monotonic = lambda: 25 * clock()"


def read_records(workdir):
    return {path.parent.name: path.read_bytes() for path in workdir.glob("store/*/record.json")}


def extract_results(table):
    return [(cell["row"], cell["values"], cell.get("audit")) for cell in table["cells"]], read_model_bytes(table)


def kill_repeatedly(workdir, seconds):
    """Each kill comes at a random moment after the command has begun its work."""
    generator = random.Random(0)
    for number in range(1, KILL_COUNT + 1):
        before, process = read_records(workdir), start_cli(*TABLE, workdir, before=FAST_CLOCK)
        next(line for line in process.stderr if line.startswith("Curves"))
        time.sleep(generator.uniform(0, seconds))
        assert process.poll() is None, "The table was finished before the last kill."
        process.kill()
        process.communicate()
        assert before.items() <= read_records(workdir).items()
        print(f"Kill {number}: {len(read_records(workdir))} jobs are finished", flush=True)


def fill_the_disk(workdir, free_kb):
    before, used = read_records(workdir), subprocess.check_output(["df", "--output=used", workdir]).split()[-1]
    resize_disk(workdir, int(used) + free_kb)
    process = start_cli(*TABLE, workdir, before=FAST_CLOCK)
    err = process.communicate(timeout=600)[1]
    assert process.returncode == 2, err
    assert "No space left" in err, err
    assert "Traceback" not in err, err
    assert before.items() <= read_records(workdir).items()
    print(f"With {free_kb} kB free: {err.splitlines()[-1]}", flush=True)


def resize_disk(disk, kilobytes):
    subprocess.run(["mount", "-o", f"remount,size={kilobytes}k", disk], check=True)


def main():
    with TemporaryDirectory() as directory:
        uninterrupted = wait_for_json(start_cli(*TABLE, Path(directory, "uninterrupted")))
        (disk := Path(directory, "disk")).mkdir()
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1g", "tmpfs", disk], check=True)
        try:
            kill_repeatedly(disk, uninterrupted["provenance"]["seconds"] / KILL_COUNT)
            for free_kb in (0, 8, 16, 300, 2000):
                fill_the_disk(disk, free_kb)
            resize_disk(disk, 1 << 20)
            assert extract_results(wait_for_json(start_cli(*TABLE, disk))) == extract_results(uninterrupted)
            assert all(json.loads(record) for record in read_records(disk).values())
        finally:
            subprocess.run(["umount", disk], check=True)
    print("No finished job was lost. The table and its models equal those of the uninterrupted run.")


if __name__ == "__main__":
    main()
