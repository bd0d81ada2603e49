"""What the user says about a record: fields, templates, the instruction and the answer's format."""

import json
from pathlib import Path

import pytest

from orarl import compute_score, oracle_text
from orarl.cli.main import main
from tests.data.test_records import records, write

MATH, TEXT = ("--task", "math"), ("--task", "exact_match")
LABEL = "--task", "label", "--field", "question=text", "--field", "answer=label"
SQUAD = {"context": "Ada wrote it.", "question": "Who?", "answers": {"text": ["Ada", "Lovelace"], "start": [0, 0]}}


def prompts(prepared):
    return [row["prompt"][-1]["content"] for row in prepared.rows]


def oracles(prepared):
    return [oracle_text(r["data_source"], r["reward_model"]["ground_truth"], r["extra_info"]) for r in prepared.rows]


def score(row, response):
    return compute_score(row["data_source"], response, row["reward_model"]["ground_truth"], row["extra_info"])["score"]


@pytest.mark.parametrize(
    ("path", "right"), [("answers.text.0", [1, 0]), ("answers.text.1", [0, 1]), ("answers.text", [1, 1])]
)
def test_a_path_leads_into_records_and_lists(prepare, path, right):
    [row] = prepare(records(SQUAD), *TEXT, "--field", f"answer={path}", "--ignore", "context").rows
    assert [score(row, name) for name in ("Ada", "Lovelace")] == right


def test_a_path_that_no_record_has_is_an_error(refused):
    message = refused(records(SQUAD), *TEXT, "--field", "answer=answers.txt", "--ignore", "context")
    assert "answers.txt, which no row of a.jsonl has. Its fields are context, question, answers." in message
    assert "line 1: this is not valid JSON" in refused(write("b.jsonl", "[\n{},"), *TEXT, "--field", "answer=a")


def test_naming_one_field_displaces_no_other_and_wins_over_the_usual_name(prepare):
    file = records({"question": "Halve 9.", "steps": "Nine over two.", "answer": "4.5", "better": "Halve nine."})
    prepared = prepare(file, *MATH, "--field", "solution=steps", "--field", "question=better")
    assert oracles(prepared) == ["Nine over two.\n\\boxed{4.5}"]
    assert prompts(prepared)[0].startswith("Halve nine.\n")
    swapped = prepare(
        records({"question": "7", "answer": "3 + 4?"}), *MATH, *("--field=question=answer", "--field=answer=question")
    )
    assert oracles(swapped) == ["\\boxed{7}"]


def test_a_template_builds_the_question_and_a_record_s_text_is_never_one(prepare):
    flags = "--template", r"{{context}}\n{{question}}", "--system", "On {{topic | upper}}.", "--instruction", ""
    text = "{{ 7 * 7 }} {% raw %} <b> & {answer}"
    [row] = prepare(records({"context": text, "question": "Who?", "topic": "ada", "answer": "Ada"}), *TEXT, *flags).rows
    assert row["prompt"] == [{"role": "system", "content": "On ADA."}, {"role": "user", "content": f"{text}\nWho?"}]


def test_a_field_that_a_template_lacks_is_an_error_that_names_the_record(prepare, refused):
    file = records({"text": "a", "hint": "h", "answer": "x"}, {"text": "b", "answer": "y"})
    message = refused(file, *TEXT, "--template", "{{text}} {{hint}}")
    assert "a.jsonl, line 2" in message
    assert "hint" in message
    optional = prepare(file, *TEXT, "--instruction", "", "--template", "{{text}}{% if hint %} ({{hint}}){% endif %}")
    assert prompts(optional) == ["a (h)", "b"]


@pytest.mark.parametrize("template", ["{{ text.__class__.__mro__ }}", "{{ text", "{{ items.append(1) }}"])
def test_a_template_that_is_broken_or_leaves_the_sandbox_is_refused(refused, template):
    assert "template" in refused(records({"text": "a", "items": [], "answer": "x"}), *TEXT, "--template", template)
    assert not list(Path().glob("out/*"))


def test_the_instruction_can_be_replaced_or_left_out(prepare):
    file = records({"question": "2 + 2?", "answer": 4})
    assert prompts(prepare(file, *MATH, "--instruction", "")) == ["2 + 2?"]
    assert prompts(prepare(file, *MATH, "--instruction", "Box it.")) == ["2 + 2?\nBox it."]


@pytest.mark.parametrize(
    ("task", "asked", "flags", "oracle"),
    [
        ("math", "End with a line of the form 'Answer: X'.", (), "Answer: 4"),
        ("math", "Put the result after ####.", ("--answer-format", "#### {answer}"), "#### 4"),
        ("exact_match", "Reply as <r>RESULT</r>.", ("--answer-format", "<r>{answer}</r>"), "<r>4</r>"),
    ],
)
def test_a_prompt_s_own_format_is_the_only_one_and_oracle_and_reward_follow_it(
    prepare, check, task, asked, flags, oracle
):
    prepared = prepare(records({"question": f"2 + 2? {asked}", "answer": 4}), "--task", task, *flags)
    assert oracles(prepared) == [oracle]
    assert "box" not in prompts(prepared)[0]
    assert [score(prepared.rows[0], text) for text in (f"So.\n{oracle}", oracle.replace("4", "5"))] == [1, 0]
    assert check(prepared.path)["ok"]


def test_a_prompt_that_asks_for_an_unknown_format_gets_no_second_instruction(prepare):
    rows = [{"question": text, "answer": 4} for text in ("2 + 2? Give your answer as JSON.", "3 + 1?")]
    prepared = prepare(records(*rows), *MATH)
    assert len(prepared.rows) == 1
    assert "--answer-format" in prepared.reasons["line 1"]


def test_a_chat_in_a_table_s_cell_is_read_as_a_chat(prepare):
    chat = json.dumps([{"role": "system", "content": "Be kind."}, {"role": "user", "content": "Who?"}])
    file = write("a.csv", 'prompt,answer\n"{}",Ada\n'.format(chat.replace('"', '""')))
    assert prepare(file, *TEXT, "--instruction", "").rows[0]["prompt"] == json.loads(chat)


def test_a_preview_shows_prompt_oracle_and_score_and_writes_nothing(prepare, capsys):
    file = records(*({"question": f"Name {n}.", "answer": f"number {n}"} for n in range(9)))
    assert main(["data", "prepare", str(file), *TEXT, "--preview", "2", "--out", "out/train.parquet"]) == 0
    shown = capsys.readouterr().out
    assert list(Path().iterdir()) == [file]
    for number, prompt in enumerate(prompts(prepare(file, *TEXT))):
        assert (f"--- user\n{prompt}\n--- oracle, which scores 1\nnumber {number}\n" in shown) == (number < 2)
