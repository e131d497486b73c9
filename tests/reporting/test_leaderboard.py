"""Which setting of a sweep wins, and what the screen and the CSV say of it."""

import math
import shutil
import subprocess

import pytest

from parallelx.config.compose import compose, sweep_overrides
from parallelx.jobs.reporting.cli import main
from parallelx.jobs.reporting.leaderboard import leaderboards
from parallelx.jobs.reporting.objective import Objective
from parallelx.jobs.reporting.overrides import command_line
from parallelx.jobs.reporting.ranking import group_results
from parallelx.result import Result
from tests.helpers import ROOT, command
from tests.reporting.samples import make_result, save_all, tuned, tuning_sweep
from tests.reporting.test_report import csv_rows
from tests.reporting.wandb_files import read_run


def ranks(results):
    (board,) = leaderboards(results)
    return [(entry.rank, entry.label, board.outcome(entry)) for entry in board.settings]


def test_the_screen_and_the_csv_lead_with_the_winner(tmp_path, capsys):
    save_all(tmp_path, tuning_sweep())
    assert main([str(tmp_path)]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()]
    repeat = "parallelx task=finetune task.lr=0.01 adapter.r=8 seed=1"
    assert lines[:-2] == [
        "gpt2 finetune. Winner, with the lowest evaluation loss: task.lr=0.01 adapter.r=8 (2.0500).",
        "# task.lr adapter.r mean evaluation loss range seeds verdict",
        "1 0.01 8 2.0500 2.0000 to 2.1000 0,1 pass winner",
        "2 0.01 4 2.8000 2.5000 to 3.1000 0,1 pass",
        "3 0.001 8 3.2500 3.2000 to 3.3000 0,1 pass",
        "4 0.001 4 3.5500 3.5000 to 3.6000 0,1 pass",
        f"Best {tmp_path / '7'}",
        f"Repeat {repeat}",
    ]
    rows = csv_rows(tmp_path)
    assert list(rows[0].values())[:7] == ["1", "winner", "0.01", "8", "0", "eval_loss", "2.05"]
    assert [row["rank"] for row in rows] == list("11223344")
    assert (rows[1]["command"], rows[1]["folder"], rows[1]["eval_loss"]) == (repeat, "7", "2.0")


@pytest.mark.parametrize(("losses", "outcomes"), [((2.2, 2.21), ["tie", "tie"]), ((2.4, 2.41), ["winner", ""])])
def test_a_lead_within_the_range_of_the_seeds_is_a_tie(losses, outcomes):
    results = [tuned(2.0, lr=0.1), tuned(2.2, lr=0.1, seed=1), tuned(losses[0]), tuned(losses[1], seed=1)]
    assert [outcome for _, _, outcome in ranks(results)] == outcomes


def test_a_seed_that_was_run_twice_counts_once():
    (board,) = leaderboards([tuned(2.0), tuned(2.0), tuned(3.0, lr=0.1), tuned(None, "error", lr=0.1)])
    assert [entry.values for entry in board.ranked] == [[2.0], [3.0]]
    assert "may be chance" in board.remarks[0]


def test_no_layout_wins_by_its_loss():
    results = [tuned(2.0, swept=["parallel"], tensor=2), tuned(2.01, swept=["parallel"], data=2)]
    assert ranks(results) == [(1, "parallel=tp2", "tie"), (2, "parallel=dp2", "tie")]


@pytest.mark.parametrize(
    ("loss", "verdict"),
    [(0.1, "fail"), (0.1, "error"), (0.1, "partial"), (0.1, "unverified"), (math.nan, "pass"), (None, "pass")],
)
def test_a_setting_with_a_seed_that_cannot_be_trusted_is_not_ranked(loss, verdict):
    results = [tuned(1.0, lr=0.1), tuned(loss, verdict, lr=0.1, seed=1), tuned(3.0), tuned(3.1, seed=1)]
    assert ranks(results) == [(1, "task.lr=0.001", ""), (None, "task.lr=0.1", "")]
    assert leaderboards(results)[0].remarks[0].startswith("Not ranked: task.lr=0.1. With seed=1: ")


def test_without_a_pass_there_is_no_winner():
    (board,) = leaderboards([tuned(1.0, "unverified"), tuned(2.0, "fail", lr=0.1)])
    assert board.answer.startswith("No winner") and not board.ranked


@pytest.mark.parametrize(
    "change",
    [
        lambda result: result.metrics.update(eval_checksum=1),
        lambda result: result.config["model"]["config"].update(router_aux_loss_coef=0),
    ],
    ids=["targets", "loss"],
)
def test_losses_of_other_targets_or_of_another_kind_are_ranked_apart(change):
    results = [tuned(3.0), tuned(2.0, lr=0.1), tuned(1.0, lr=0.2)]
    change(results[2])
    first, second = leaderboards(results)
    assert (first.ranked[0].label, first.caveat[:12]) == ("task.lr=0.1", "Ranked apart")
    assert second.answer.startswith("The only setting")


def test_a_failed_seed_counts_against_its_own_setting_among_several_rankings():
    other = [tuned(3.0, r=4), tuned(3.1, r=4, seed=1)]
    for result in other:
        result.metrics["eval_checksum"] = 1
    boards = leaderboards([*other, tuned(1.0), tuned(None, "error", seed=1)])
    assert [(len(board.results), len(board.ranked)) for board in boards] == [(2, 1), (2, 0)]


def test_results_of_an_earlier_release_are_compared_by_their_configs():
    results = [tuned(3.0), tuned(2.0, lr=0.1), tuned(2.1, lr=0.1, seed=1), tuned(1.0)]
    results[3].config["data"]["eval_path"] = "easy.jsonl"
    for result in results:
        result.command = []
        del result.metrics["eval_checksum"], result.config["sweep"]["swept"]
    del results[0].config["task"]["warmup_steps"]
    first, second = leaderboards(results)
    assert [(entry.label, entry.seeds) for entry in first.ranked] == [
        ("task.lr=0.1", ["0", "1"]),
        ("task.lr=0.001", ["0"]),
    ]
    assert "data.eval_path=easy.jsonl" in second.title


def test_jobs_that_differ_in_a_key_that_no_sweep_named_are_not_taken_for_seeds():
    longer = tuned(1.0, seed=1)
    longer.config["task"]["steps"] = 1000
    assert [label for _, label, _ in ranks([tuned(3.0), longer])] == [
        "task.lr=0.001 task.steps=1000",
        "task.lr=0.001 task.steps=3",
    ]


def test_a_sweeper_gets_the_objective_that_the_report_ranks_by():
    slow, fast = tuned(2.0), tuned(3.0, lr=0.1, step_seconds=0.1)
    for direction, label, value in (("minimize", "task.lr=0.001", 2.0), ("maximize", "task.lr=0.1", 40)):
        slow.direction = fast.direction = direction
        assert ranks([slow, fast])[0] == (1, label, "winner")
        assert Objective.of_result(slow).value(slow) == value


def test_a_search_goes_on_after_a_loss_that_is_not_finite():
    diverged = tuned(math.nan)
    objective = Objective.of_result(diverged)
    assert (objective.value(diverged), objective.why_missing(diverged)) == (math.inf, None)


def test_the_seeds_of_a_sweep_for_speed_are_taken_together():
    times = {(1, 0): 0.5, (1, 1): 0.6, (2, 0): 0.3, (2, 1): 0.31}
    results = [
        make_result(step_seconds=time, tensor=size, config={"seed": seed}) for (size, seed), time in times.items()
    ]
    assert ranks(results) == [(1, "parallel=tp2", "winner"), (2, "parallel=single", "")]
    assert leaderboards(results[::2]) == []


def test_the_fastest_job_is_named_by_a_swept_key_of_its_task():
    results = [
        make_result(step_seconds=1 / parts, config={"sweep": {"swept": ["task.accumulate"]}}) for parts in (1, 2)
    ]
    results[1].config["task"]["accumulate"] = 2
    assert group_results(results)[0].winner.label == "single task.accumulate=2"


def test_runs_without_evaluation_data_are_told_how_to_get_a_winner(tmp_path, capsys):
    results = [make_result(task="finetune"), make_result(task="finetune")]
    results[1].config["task"]["lr"] = 0.1
    save_all(tmp_path, results)
    main([str(tmp_path)])
    assert "set data.eval_path" in capsys.readouterr().out


def test_dry_runs_show_their_time_memory_and_fit(tmp_path, capsys):
    results = [make_result("unverified", data=size, config={"dry_run": True}) for size in (1, 2)]
    for size, result in enumerate(results, start=1):
        predicted = {"step_seconds": 4 / size, "tokens_per_second": size, "peak_memory_bytes": 2**33 / size}
        result.metrics = {f"predicted_{name}": value for name, value in (predicted | {"to_fit": size > 1}).items()}
    save_all(tmp_path, results)
    main([str(tmp_path)])
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.strip().splitlines()]
    assert lines[2:4] == ["single 4 s 1 8 GiB no", "dp2 2 s 2 4 GiB yes"]


@pytest.mark.skipif(shutil.which("bash") is None, reason="needs bash")
def test_a_shell_reads_the_command_as_it_was_given():
    arguments = ["task.prompts=['a \"b\"','$(echo x) *']", "data.path='it\\'s\né\x1b'", "task.lr=${adapter.alpha}"]
    line = command_line(Result("pass", command=arguments))
    echoed = subprocess.run(["bash", "-c", f"printf '%s\\0' {line}"], capture_output=True, check=True).stdout
    assert echoed.decode().split("\0")[1:-1] == arguments and line.isprintable()
    plain = Result("pass", command=["model.name_or_path='org/a-1'", "data.path='rows'"])
    assert command_line(plain) == "parallelx model.name_or_path=org/a-1 data.path=rows"


def test_the_swept_keys_are_those_of_the_experiment_and_the_command_line():
    overrides = ["experiment=pipeline_inference", "model=bert", "seed=range(2)", "model.config.num_hidden_layers=1,2"]
    _, composed = compose(overrides, sweep=True)
    assert sweep_overrides(overrides, composed) == [
        "sweep.swept=['task.batch_size','seed','model.config.num_hidden_layers']"
    ]


@pytest.mark.breadth
def test_the_command_of_a_real_sweep_repeats_its_winner(tmp_path):
    (tmp_path / "my conf/experiment").mkdir(parents=True)
    experiment = "# @package _global_\nhydra: {mode: MULTIRUN, sweeper: {params: {task.lr: '1e-4,1e-2'}}}"
    (tmp_path / "my conf/experiment/rates.yaml").write_text(experiment)
    shutil.copy(ROOT / "README.md", tmp_path / "it's $here.txt")
    job = "model=gpt2 model.size=tiny task=finetune task.steps=2 data=text data.eval_rows=8 wandb.mode=offline"
    given = ["--config-dir=my conf", "data.path=it's $here.txt", "data.eval_path=it's $here.txt"]
    status, screen = command(f"{job} experiment=rates task.seq_len=8,16 hydra.sweep.dir=sweep", tmp_path, *given)
    assert status == 0, screen
    results = [Result.load(tmp_path / f"sweep/{number}") for number in range(4)]
    assert len({read_run(result.folder).name for result in results}) == 4
    assert read_run(results[0].folder).name == "task.lr=0.0001 task.seq_len=8"
    # Rows that are cut elsewhere have other targets.
    boards = leaderboards(results)
    assert [board.ranked[0].label for board in boards] == [f"task.lr=0.01 task.seq_len={length}" for length in (8, 16)]
    best = boards[0].ranked[0].best
    assert f"Repeat  {command_line(best)}\n" in screen

    status, screen = command("hydra.run.dir=again", tmp_path, *best.command)
    assert status == 0, screen
    assert Result.load(tmp_path / "again").metrics["eval_loss"] == best.metrics["eval_loss"]
