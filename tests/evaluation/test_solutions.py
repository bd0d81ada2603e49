"""`orarl teacher generate` with a server on 127.0.0.1 or a tiny model, and the training data that it writes."""

import io
import json
import shlex
import threading
from collections import Counter
from pathlib import Path

import datasets
import pandas
import pyarrow.parquet
import pytest
from PIL import Image

from orarl.cli.main import main
from orarl.integrations.launch.local_run import read_json_lines
from orarl.samples.demonstrations import read_demonstrations
from orarl.samples.host_layouts import unpack
from orarl.tasks.registry import oracle_text
from tests.annotated import write_records
from tests.e2e.launching import TINY_RUN, run_verl
from tests.evaluation.serving import parsed, said, save_student
from tests.tiny_model import make_teacher, make_tokenizer, save_tiny_model
from tests.tiny_vision import save_model
from tests.verl_data import row

COMMAND = "teacher", "generate", "--teacher", "big", "--data", "train.parquet", "--out", "solved.parquet"
LOG = Path("solved.responses.jsonl")
ROWS = [row("mine", f"{n} + 1?", str(n + 1), index=n) for n in range(4)]
REWARD = """
def compute_score(data_source, solution_str, ground_truth, extra_info, top=1):
    print("scoring")
    if "boom" in solution_str:
        raise RuntimeError("boom")
    return top * (0.1 + 0.9 * solution_str.endswith(f"= {ground_truth}"))

def accept(solution_str, **_):
    return 1

def for_easyr1(inputs):
    return [{"overall": float(each["response"].endswith(f"= {each['ground_truth']}"))} for each in inputs]
"""


def question(body):
    return body["messages"][-1]["content"]


def solution(n):
    return f"<think>\nAdd one to {n}.\n</think>\n\nsum = {n + 1}"


def solve(body):
    return parsed(solution(int(question(body).split()[0])))


def save(rows):
    pandas.DataFrame(rows).to_parquet("train.parquet")


def read(path="solved.parquet"):
    return pyarrow.parquet.read_table(path).to_pylist()


def oracles(path="solved.parquet"):
    return [(sample["extra_info"] or {}).get("oracle") for sample in read(path)]


def asked(server):
    """Return how often each prompt was sent since the last call."""
    counts = Counter(question(body) for *_, body in server.requests)
    server.requests.clear()
    return [counts[sample["prompt"][0]["content"]] for sample in ROWS]


def in_turn(*replies):
    """Return a server's `reply` that gives the prompt of row n the choices `replies[n]` in turn, and then solves it."""
    remaining = {f"{n} + 1?": list(choices) for n, choices in enumerate(replies)}
    return lambda body: remaining[question(body)].pop(0) if remaining.get(question(body)) else solve(body)


def check_as_advised(summary):
    [line] = [line for line in summary.splitlines() if line.startswith("Check it with: ")]
    return main(shlex.split(line)[4:])


@pytest.fixture(autouse=True)
def files(in_scratch_folder):
    save(ROWS)
    Path("reward.py").write_text(REWARD)


@pytest.fixture
def generate(server, capsys):
    server.reply = solve

    def run(*arguments, status=0, reward=("--reward", "reward.py")):
        capsys.readouterr()
        returned = main([*COMMAND, "--server", server.url, *reward, *map(str, arguments)])
        printed = capsys.readouterr()
        assert returned == status, printed.err
        return printed.err if status else printed.out

    return run


def test_solutions_become_oracles_that_the_check_accepts_and_all_else_stays(generate, server):
    summary = generate()
    assert read() == [
        sample | {"extra_info": {"index": n, "oracle": solution(n)}} for n, sample in enumerate(read("train.parquet"))
    ]
    assert {(body["temperature"], "seed" in body) for *_, body in server.requests} == {(0, False)}
    assert summary.startswith("solved.parquet holds all 4 rows. The teacher solved 4")
    assert "data.train_files=solved.parquet" in summary
    assert check_as_advised(summary) == 0
    assert sorted(path.name for path in Path().glob("*solved*")) == ["solved.parquet", LOG.name]


@pytest.mark.slow
def test_verl_trains_on_the_solutions_and_withholds_the_bare_answer_of_an_unsolved_row(generate, server):
    save([sample | {"data_source": "math_dapo"} for sample in ROWS])
    server.reply = in_turn([said("I guess = 99")])
    generate()
    save_tiny_model(Path("model"))
    files = "data.train_files=solved.parquet", "data.val_files=train.parquet"
    sizes = f"data.train_batch_size={len(ROWS)}", "data.max_response_length=48", "actor_rollout_ref.rollout.n=8"
    reward = "reward.custom_reward_function.path=reward.py"
    run = run_verl(Path.cwd(), "+orarl=[cpu,auto]", *TINY_RUN, *files, *sizes, reward)
    assert run.status == 0, run.log[-8000:]
    [update], decode = run.calls("train", 1), make_tokenizer().decode
    encouraged = {decode(trained["responses"]) for trained in update if trained["advantages"][0] > 0}
    assert encouraged == {f"{solution(n)}<end>" for n in (1, 2, 3)}
    assert run.metrics(1)["orarl/oracles_bare"] == 1


def test_a_prompt_is_asked_until_it_is_solved_and_each_flaw_is_counted(generate, server):
    wrong, cut_off = said("I guess = 99"), said("Add one, sum = 3", "length")
    server.reply = in_turn([], [wrong], [cut_off, said("boom"), said("= 3")], [wrong, wrong])
    summary = generate("--samples", 3)
    assert len({body["seed"] for *_, body in server.requests}) == 9
    assert {body["temperature"] for *_, body in server.requests} == {0.7}
    assert asked(server) == [1, 2, 3, 3]
    assert oracles() == [solution(0), solution(1), None, solution(3)]
    for line in (
        "1 row(s) have no solution",
        "3 scored below --full-score",
        "1 did not end within --max-tokens. For example, train.parquet, row 3",
        "1 made the reward function raise",
        "1 gave the right answer without any reasoning",
    ):
        assert line in summary

    assert "wrote 0 response(s), and 9 came from" in generate("--samples", 3)
    generate("--samples", 5)
    assert asked(server) == [0, 0, 1, 0]
    assert oracles() == list(map(solution, range(4)))


def test_a_new_setting_asks_only_for_what_it_could_change(generate, server):
    server.reply = in_turn([], [parsed("Add", "length")], [said("I guess = 99")])
    generate()
    assert asked(server) == [1, 1, 1, 1]
    generate("--max-tokens", 1000, "--seed", 1)  # A seed changes no greedy response.
    assert asked(server) == [0, 1, 0, 0]
    generate("--max-tokens", 1000, "--samples", 2)
    assert asked(server) == [0, 0, 1, 0]
    save([row("mine", "7 + 1?", "8", index=7), *reversed(ROWS)])
    generate()
    assert len(server.requests) == 1
    assert oracles() == list(map(solution, [7, 3, 2, 1, 0]))


def test_after_a_failure_the_answers_under_way_are_kept_and_a_torn_line_is_dropped(generate, server):
    has_failed = threading.Event()

    def fail_on_the_first(body):
        if question(body) == "0 + 1?":
            has_failed.set()
            return 401
        has_failed.wait()
        return solve(body)

    server.reply = fail_on_the_first
    assert "row 1: " in generate(status=1)
    assert (asked(server), Path("solved.parquet").exists()) == ([1, 1, 1, 1], False)
    LOG.write_bytes(LOG.read_bytes() + b'{"orarl_format": 1, "teacher": "b\xc3')
    server.reply = solve
    generate()
    assert asked(server) == [1, 0, 0, 0]
    assert (oracles(), len(read_json_lines(LOG))) == (list(map(solution, range(4))), 4)


def test_a_slow_answer_holds_up_no_other_prompt(generate, server):
    last_was_asked = threading.Event()

    def answer_the_first_last(body):
        if question(body) == "3 + 1?":
            last_was_asked.set()
        if question(body) == "0 + 1?" and not last_was_asked.wait(30):
            return 401
        return solve(body)

    server.reply = answer_the_first_last
    assert "solved 4" in generate("--batch-size", 2)


def test_rows_with_one_prompt_share_its_responses_and_are_scored_apart(generate, server):
    save([ROWS[0]] * 300 + [row("mine", "0 + 1?", "5", index=0)])
    generate()
    assert asked(server) == [1, 0, 0, 0]
    assert oracles() == [solution(0)] * 300 + [None]


def test_an_oracle_in_the_data_stays_unless_it_is_to_be_replaced(generate, server):
    given = ["mine", "mine too", " ", None]
    save([sample | {"extra_info": {"oracle": oracle}} for sample, oracle in zip(ROWS, given, strict=True)])
    server.reply = in_turn([said("I guess = 99")])
    assert "2 row(s) keep the oracle that they had" in generate()
    assert (asked(server), oracles()) == ([0, 0, 1, 1], ["mine", "mine too", solution(2), solution(3)])
    assert "1 of these solutions replaced an oracle" in generate("--replace-oracles")
    assert (asked(server), oracles()) == ([1, 1, 0, 0], ["mine", *map(solution, [1, 2, 3])])
    assert "All 4 rows have an oracle" in generate("--data", "solved.parquet", "--out", "again.parquet", status=1)


@pytest.mark.parametrize(
    "extra_infos",
    [None, [None] * 4, [None, None, {"index": 2}, {"index": 3}], [{"oracle": None}] * 4, [{}] * 4],
    ids=["no column", "all null", "some null", "a field of nulls", "empty"],
)
def test_any_extra_info_gets_the_oracle(generate, server, extra_infos):
    rows = [{name: value for name, value in sample.items() if name != "extra_info"} for sample in ROWS]
    if extra_infos:
        rows = [sample | {"extra_info": extra_info} for sample, extra_info in zip(rows, extra_infos, strict=True)]
    write_records(Path("a.jsonl"), rows)
    server.reply = in_turn([said("I guess = 99")])
    generate("--data", "a.jsonl")
    assert oracles() == [None, *map(solution, [1, 2, 3])]


def test_several_files_become_one_if_their_columns_agree(generate):
    pandas.DataFrame(ROWS[:1]).iloc[:, ::-1].to_parquet("reversed.parquet")
    generate("--data", "train.parquet", "reversed.parquet")
    assert oracles() == list(map(solution, [0, 1, 2, 3, 0]))
    pandas.DataFrame(ROWS).assign(level=1).to_parquet("wider.parquet")
    assert "differ in the column `level`" in generate("--data", "train.parquet", "wider.parquet", status=1)


def test_the_student_s_template_and_limit_decide_the_oracle_without_a_new_request(generate, server):
    server.reply = in_turn([parsed(f"{'Hmm. ' * 20}</think>sum = 1")], [said("One more.\n\nsum = 2")])
    assert "Not checked" in generate()
    asked(server)
    summary = generate("--student", save_student("<think>\n"), "--max-response-length", 50)
    assert asked(server) == [0, 0, 0, 0]
    assert oracles() == [
        None,
        "One more.\n\nsum = 2\n</think>\n\nsum = 2",
        "Add one to 2.\n</think>\n\nsum = 3",
        "Add one to 3.\n</think>\n\nsum = 4",
    ]
    assert "took more tokens than --max-response-length. For example, train.parquet, row 1: it takes 116" in summary
    assert "The longest solution takes 37 tokens" in summary
    server.reply = in_turn([said("One<end>more, sum = 1")])
    summary = generate("--student", "student", "--max-response-length", 50, "--samples", 2)
    assert "1 held the token that ends the student's turn" in summary
    assert check_as_advised(summary) == 0


def test_nothing_is_written_if_nothing_is_solved_and_a_wrong_full_score_shows(generate, server):
    message = generate("--reward-kwargs", '{"top": 0.5}', status=1)
    assert ("None of the 4 rows was solved" in message, "scored 0.5" in message) == (True, True)
    assert not Path("solved.parquet").exists()
    assert check_as_advised(generate("--reward-kwargs", '{"top": 0.5}', "--full-score", 0.5)) == 0
    assert "A response scored 10, above --full-score" in generate("--reward-kwargs", '{"top": 10}')
    assert asked(server) == [1, 1, 1, 1]


def test_a_refused_prompt_is_named_and_a_server_that_refuses_all_is_left_alone(generate, server):
    server.reply = in_turn([400])
    assert "The teacher refused 1 prompt(s). For example, train.parquet, row 1" in generate("--samples", 3)
    assert (asked(server), oracles()) == ([1, 1, 1, 1], [None, *map(solution, [1, 2, 3])])
    save([row("mine", f"{n} + 1?", "?") | {"extra_info": None} for n in range(50)])
    server.reply = lambda body: 400
    assert "refused its first 32 prompts" in generate("--out", "new.parquet", "--batch-size", 1, status=1)
    assert len(server.requests) == 32


def test_prepared_images_and_videos_reach_the_server_and_keep_their_schema(generate, server, media):
    answers = [oracle_text(s["data_source"], s["reward_model"]["ground_truth"], s["extra_info"]) for s in read(media)]
    remaining = iter(answers)
    server.reply = lambda body: parsed(f"I look closely.</think>{next(remaining)}")
    summary = generate("--data", media, "--batch-size", 1, reward=())
    assert oracles() == [f"<think>I look closely.</think>{answer}" for answer in answers]
    assert [question(body)[0]["type"] for *_, body in server.requests[:2]] == ["video_url", "image_url"]
    assert pyarrow.parquet.read_schema("solved.parquet").equals(pyarrow.parquet.read_schema(media))
    assert check_as_advised(summary) == 0


def test_the_hosts_loader_still_opens_embedded_images(generate, server):
    file = io.BytesIO()
    Image.new("RGB", (64, 64), "red").save(file, "PNG")
    sample = row("mine", "<image>How many?", "1", index=0) | {"images": [{"bytes": file.getvalue(), "path": None}]}
    data = datasets.Dataset.from_list([sample]).cast_column("images", datasets.Sequence(datasets.Image()))
    data.to_parquet("train.parquet")
    server.reply = lambda body: parsed(solution(0))
    generate()
    [loaded] = datasets.Dataset.from_parquet("solved.parquet", cache_dir="cache")
    assert (loaded["images"][0].size, loaded["extra_info"]) == ((64, 64), {"index": 0, "oracle": solution(0)})


def test_a_local_model_s_samples_depend_on_the_seed_and_not_on_the_batch():
    save_tiny_model(Path("big"), make_teacher())

    def sample(name, *arguments):
        flags = "--reward", "reward.py", "--samples", "2", "--max-tokens", "6", "--out", f"{name}.parquet"
        assert main([*COMMAND, *flags, *arguments]) == 1
        lines = read_json_lines(Path(f"{name}.responses.jsonl"))
        return {(line["prompt"], line["attempt"]): line["response"] for line in lines}

    together = sample("together")
    assert len(set(together.values())) == 8
    assert sample("alone", "--batch-size", "1") == together
    assert sample("reseeded", "--seed", "1") != together
    greedy = sample("greedy", "--samples", "1")
    assert sample("cold", "--samples", "1", "--temperature", "1e-5") == greedy


def test_a_local_model_solves_samples_with_media_and_names_those_that_are_too_long(media, capsys):
    folder = save_model(Path("big"))
    generation, config = folder / "generation_config.json", folder / "config.json"
    generation.write_text(json.dumps({"eos_token_id": list(range(1, 20))}))  # so that most responses end soon
    flags = "--data", media, "--reward", "reward.py", "--reward-name", "accept", "--samples", "20", "--max-tokens", "30"
    assert main([*COMMAND, *flags, "--temperature", "5"]) == 0
    assert set(oracles()) <= {line["response"].lstrip() for line in read_json_lines(LOG) if line["finished"]}

    settings = json.loads(config.read_text())
    settings["text_config"]["max_position_embeddings"] = 250
    config.write_text(json.dumps(settings))
    assert main([*COMMAND, *flags, "--temperature", "5", "--out", "short.parquet"]) == 0
    solved = sum(oracle is not None for oracle in oracles("short.parquet"))
    assert 1 < solved < 8
    assert f"The teacher refused {8 - solved} prompt(s)" in capsys.readouterr().out


def test_easyr1_s_own_layout_gets_the_column_oracle(generate, server):
    rows = [{"problem": f"{n} + 1?", "answer": str(n + 1)} for n in range(2)]
    save(rows)
    Path("format.jinja").write_text("{{ content | trim }} Think first.\n")
    assert "add --trainer easyr1" in generate(status=1)
    summary = generate("--trainer", "easyr1", "--reward", "reward.py:for_easyr1", "--format-prompt", "format.jinja")
    assert {question(body) for *_, body in server.requests} == {"0 + 1? Think first.", "1 + 1? Think first."}
    assert read() == [sample | {"oracle": solution(n)} for n, sample in enumerate(rows)]
    assert check_as_advised(summary) == 0


def test_data_prepared_for_easyr1_gets_the_oracle_in_its_annotation(generate, server):
    records = write_records(Path("raw.jsonl"), [{"problem_type": "math", "problem": "2 + 2?", "answer": "4"}])
    assert main(["data", "prepare", str(records), "--trainer", "easyr1", "--out", "prepared.parquet"]) == 0
    server.reply = lambda body: said(r"Two twos make \boxed{4}")
    summary = generate("--data", "prepared.parquet", reward=())
    task, truth, extra_info = unpack(read("prepared.parquet")[0]["annotation"])
    assert unpack(read()[0]["annotation"]) == (task, truth, extra_info | {"oracle": r"Two twos make \boxed{4}"})
    assert check_as_advised(summary) == 0


def test_a_server_writes_demonstrations_as_its_model_did_or_as_the_student_must(generate, server):
    server.prompt_text = "<turn>?<end><turn><think>\n"
    server.reply = lambda body: parsed("Add.</think>Done")

    def responses(name, *arguments):
        generate("--out", name, *arguments, reward=())
        return {demonstration.response for demonstration in read_demonstrations(Path(name))}

    assert responses("plain.jsonl") == {"Add.</think>Done"}
    assert responses("fitted.jsonl", "--student", save_student(), "--temperature", 1) == {"<think>Add.</think>Done"}
    assert len({body["seed"] for *_, body in server.requests[-4:]}) == 4
    assert "has another temperature" in generate("--out", "fitted.jsonl", "--student", "student", reward=(), status=1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--out", "train.parquet"], "would replace the input train.parquet"),
        (["--out", "other.parquet"], "other.parquet exists, and this command did not write it"),
        (["--out", "moved.parquet"], "exists without moved.responses.jsonl"),
        (["--out", "foreign.parquet"], "foreign.responses.jsonl, line 1 is not a response that this command stored"),
        (["--out", "later.parquet"], "has orarl_format 2, but this orarl reads 1"),
        (["--teacher", "bigger"], "has the teacher big, but this command has bigger"),
        (["--out", "new.jsonl"], "--reward is for solutions that become oracles"),
        (["--origin", "mine"], "--origin names demonstrations"),
        (["--samples", 2, "--temperature", 0], "would be the same response"),
        (["--max-response-length", 9], "Add --student MODEL"),
        (["--format-prompt", "a.jinja"], "Add --trainer easyr1"),
        (["--reward-kwargs", '{"typo": 1}'], "unexpected keyword argument 'typo'"),
        (["--data", "train.csv"], "Run orarl data prepare on it"),
        (["--data", "absent.parquet"], "Cannot read absent.parquet"),
        (["--data", "mixed.jsonl"], "Parquet cannot hold the column `reward_model`"),
        (["--data", "text.jsonl"], "text.jsonl, line 1: its `extra_info` is not an object"),
    ],
)
def test_a_wrong_command_says_why_and_neither_asks_nor_writes(generate, server, arguments, message):
    generate()
    asked(server)
    Path("other.parquet").write_bytes(Path("train.parquet").read_bytes())
    Path("moved.parquet").write_bytes(Path("solved.parquet").read_bytes())
    Path("foreign.responses.jsonl").write_text('{"response": "mine"}')
    Path("later.responses.jsonl").write_text('{"orarl_format": 2}\n')
    write_records(Path("mixed.jsonl"), [ROWS[0], row("mine", "?", 1, index=1)])
    write_records(Path("text.jsonl"), [ROWS[0] | {"extra_info": "{}"}])
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    assert message in generate(*arguments, status=1)
    assert ({path: path.read_bytes() for path in Path().glob("*.*")}, server.requests) == (before, [])
