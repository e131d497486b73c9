"""For tests of what a job does to the files in its folder."""

import json


def contents(folder):
    """Every file's bytes. Logs are left out, as they are only ever appended to."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.parent.name != "logs")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def with_a_replaceable_model(result):
    """Leave a finished job's folder as if the job had been killed just after its save. Returns the folder."""
    ledger = result.folder / ".parallelx-job.json"
    ledger.write_text(json.dumps(json.loads(ledger.read_text()) | {"facts": {}}))
    (result.folder / "result.json").unlink()
    return result.folder
