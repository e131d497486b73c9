from parallelx.jobs.reporting.ranking import group_results
from parallelx.result import Result
from tests.reporting.samples import make_result


def places(group):
    return {entry.label: entry.place for entry in group.entries}


def test_only_a_pass_with_a_valid_timing_is_ranked():
    (group,) = group_results(
        [
            make_result(step_seconds=1.0),
            make_result(step_seconds=0.8, tensor=2),
            make_result("fail", step_seconds=0.1, data=2),
            make_result("unverified", step_seconds=0.1, pipeline=2),
            make_result(step_seconds=0.1, tensor=4, metrics={"timing_valid": False}),
            make_result(pipeline=4, metrics={"step_seconds": None}),
            make_result("error", data=4),
        ]
    )
    assert places(group) == {"tp2": 1, "single": 2, **dict.fromkeys(["dp2", "pp2", "tp4", "pp4", "dp4"])}
    assert group.answer == "Fastest correct: tp2 (25 tokens/s, 1.25x one device)."


def test_a_gap_within_the_spread_is_a_tie():
    noisy = make_result(step_seconds=0.55, metrics={"step_seconds_spread": 0.1})
    (group,) = group_results([noisy, make_result(tensor=2), make_result(step_seconds=0.6, data=2)])
    assert [entry.label for entry in group.ties] == ["single"]


def test_groups_that_differ_in_their_loss_are_titled_by_that():
    results = [make_result(config={"loss": {"beta": beta}}) for beta in (0.1, 0.5)]
    results[1].work = "another"
    assert [group.title.split()[-1] for group in group_results(results)] == ["loss.beta=0.1", "loss.beta=0.5"]


def test_other_work_and_other_hardware_are_other_groups_with_telling_titles():
    longer, elsewhere = make_result(), make_result(model="bert")
    longer.work, longer.config["task"]["seq_len"] = "longer", 64
    elsewhere.environment["devices"] = ["H100"]
    titles = [group.title for group in group_results([make_result(), longer, make_result(model="bert"), elsewhere])]
    assert titles == [
        "bert generate on H100, 4 cores",
        "bert generate on Xeon 8375C, 4 cores",
        "gpt2 generate task.seq_len=32",
        "gpt2 generate task.seq_len=64",
    ]


def test_using_more_of_the_same_devices_is_like_work():
    one, two = make_result(), make_result(tensor=2)
    one.environment["devices"], two.environment["devices"] = ["H100"], ["H100", "H100"]
    assert len(group_results([one, two])) == 1


def test_jobs_with_one_layout_are_told_apart():
    (group,) = group_results(
        [
            make_result(pipeline=2, microbatches=2),
            make_result(pipeline=2, microbatches=4),
            make_result(pipeline=2, schedule="zbv", config={"compile": {"name": "inductor"}}),
        ]
    )
    assert list(places(group)) == ["pp2 parallel.microbatches=2", "pp2 parallel.microbatches=4", "pp2 zbv inductor"]


def test_a_job_that_died_before_resolving_its_task_joins_its_group():
    died = make_result("error", tensor=2)
    died.config["task"] |= {"name": "auto", "batch_size": None, "seq_len": None}
    groups = group_results([died, make_result(), Result("error")])
    assert [list(places(group)) for group in groups] == [["single", "tp2"], ["single"]]


def test_an_adapter_is_other_work_and_is_named_in_the_title():
    adapted, crashed = (make_result(verdict, config={"adapter": {"name": "lora"}}) for verdict in ("pass", "error"))
    adapted.work = "adapted"
    groups = group_results([make_result(), adapted, crashed])
    assert [(group.title, len(group.entries)) for group in groups] == [
        ("gpt2 generate adapter.name=lora", 2),
        ("gpt2 generate adapter.name=none", 1),
    ]


def test_dry_runs_for_other_hardware_are_told_apart():
    configs = [{"dry_run": True, "hardware": {"name": name}} for name in ("a100", "h100")]
    (group,) = group_results([make_result("unverified", config=config) for config in configs])
    assert list(places(group)) == ["single hardware=a100", "single hardware=h100"]
