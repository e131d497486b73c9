import pytest

from parallelx.utils import memory

V2 = ("0::/slurm/job_7/step_0", "slurm/job_7", "memory.max", "memory.current", "inactive_file")
V1 = (
    "5:cpu:/other\n4:memory:/slurm/job_7/step_0",
    "memory/slurm/job_7",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    "total_inactive_file",
)


@pytest.mark.parametrize(("own", "job", "limit", "usage", "cached"), [V2, V1])
def test_free_memory_is_what_the_jobs_cgroup_has_left(tmp_path, monkeypatch, own, job, limit, usage, cached):
    (tmp_path / "own").write_text(own)
    for folder, most in ((tmp_path / job / "step_0", "max"), (tmp_path / job, "1000")):
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in {limit: most, usage: "700", "memory.stat": f"anon 500\n{cached} 200"}.items():
            (folder / name).write_text(text)
    monkeypatch.setattr(memory, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(memory, "_CGROUP_ROOT", tmp_path)
    assert memory.free_bytes("cpu") == 500
