"""Full disks and mount points, which are real: each test mounts a small tmpfs in a namespace of its own."""

import subprocess
import sys
from pathlib import Path

import pytest

from nemo_rl_mg import files
from tests.support import oracle, runs

STORED = Path(__file__).parent / "data/format-1"


def on_a_disk(folder, size, afterwards="ls -A"):
    """A prefix for a command. The disk goes with the namespace, so `afterwards` runs in it."""
    folder.mkdir(exist_ok=True)
    script = f'mount -t tmpfs -o size={size} none "$0" && "$@"; status=$?; cd "$0"; {afterwards}; exit $status'
    return ["unshare", "--map-root-user", "--mount", "sh", "-c", script, str(folder)]


WRITES = """
import sys, tempfile
from pathlib import Path
from nemo_rl_mg import files
from nemo_rl_mg.data.tables import open_tables

disk, rows = map(Path, sys.argv[1:])
text = "x" * 200_000
tempfile.tempdir = str(disk)

def fill(folder):
    with files.new_folder(folder) as draft:
        (draft / "file").write_text(text)

for write in (
    lambda: files.write_text(disk / "text", text),
    lambda: fill(disk),
    lambda: fill(disk / "folder"),
    lambda: list(open_tables([str(rows)], "data.train", bool)),
    lambda: files.append_text(disk / "appended", text),
):
    try:
        write()
    except OSError as error:
        print(error)
"""


def test_each_write_to_a_full_disk_names_its_path_and_leaves_no_draft(tmp_path):
    disk = tmp_path / "disk"
    (tmp_path / "rows.jsonl").write_text('{"prompt": "Q"}\n' * 10_000)
    prefix = on_a_disk(disk, "64k")
    printed = subprocess.check_output([*prefix, sys.executable, "-c", WRITES, disk, tmp_path / "rows.jsonl"], text=True)
    paths = [disk / name for name in ("text", "", "folder", "", "appended")]
    assert printed.splitlines() == [*(f"[Errno 28] No space left on device: '{path}'" for path in paths), "appended"]


def test_an_empty_folder_or_a_link_stays_itself_and_a_failure_leaves_it_as_it_was(tmp_path):
    (tmp_path / "real/lost+found").mkdir(parents=True)
    (tmp_path / "real/.draft").mkdir()
    (link := tmp_path / "link").symlink_to("real")
    for name in ("first", "second"):
        with files.new_folder(link, replace=name == "second") as draft:
            (draft / name).touch()
        assert {path.name for path in (tmp_path / "real").iterdir()} == {name, "lost+found"}
    with pytest.raises(ZeroDivisionError), files.new_folder(link, replace=True) as draft:
        (draft / "third").write_text(str(1 / 0))
    assert {path.name for path in link.iterdir()} == {"second", "lost+found"}


def export(disk, **options):
    return runs.command("export", STORED / "run", disk, f"--model={STORED / 'model'}", **options)


@pytest.mark.slow
def test_an_export_to_a_full_disk_names_it_and_leaves_nothing(tmp_path):
    disk = tmp_path / "disk"
    result = export(disk / "hf", prefix=on_a_disk(disk, "8k"), status=1)
    assert result.stderr == f"Error: [Errno 28] No space left on device: '{disk / 'hf'}'\n"
    assert result.stdout == ""


@pytest.mark.slow
def test_an_export_fills_an_empty_mount_point(tmp_path):
    disk = tmp_path / "disk"
    export(disk, prefix=on_a_disk(disk, "8m", afterwards="cp -r . ../copy"))
    assert not list((tmp_path / "copy").glob(".*"))
    assert oracle.load(tmp_path / "copy").state_dict().keys() == oracle.load(STORED / "model").state_dict().keys()


@pytest.mark.slow
def test_a_worker_that_dies_of_a_full_disk_names_it(tmp_path):
    disk = tmp_path / "disk"
    recipe = runs.write_recipe(tmp_path, STORED / "model", output={"dir": str(disk)}, cluster={"max_restarts": 0})
    result = runs.command("train", recipe, prefix=on_a_disk(disk, "4k"), status=1)
    assert f"the disk of {disk / 'logs'} is full" in result.stderr
    assert "Traceback" not in result.stderr
