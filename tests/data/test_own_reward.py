"""`orarl data prepare --reward`, which needs no task: text-to-SQL, with a reward that runs the query."""

import pytest

from tests.data.test_records import records, write

SQL = """
import sqlite3

def run(query, schema):
    database = sqlite3.connect(":memory:")
    database.executescript(schema)
    return sorted(database.execute(query))

def compute_score(data_source, solution_str, ground_truth, extra_info, fence=""):
    if not solution_str.startswith(fence):
        return 0.0
    try:
        return float(run(solution_str[len(fence):], extra_info["schema"]) == run(ground_truth, extra_info["schema"]))
    except sqlite3.Error:
        return 0.0
"""
LAST_WORD = """
def compute_score(solution_str, ground_truth, **_):
    return {} * (solution_str.split()[-1] == str(ground_truth))
"""
SCHEMA = "CREATE TABLE pets (name, age); INSERT INTO pets VALUES ('Rex', 3), ('Tom', 9);"
FLAGS = "--template", r"{{schema}}\n{{ask}}", "--field", "answer=sql"


def queries(*pairs):
    return records(*({"ask": ask, "sql": sql, "schema": SCHEMA} for ask, sql in pairs))


def test_each_oracle_is_checked_with_the_function_which_gets_the_record_s_fields(prepare, check):
    file = queries(("Names?", "SELECT name FROM pets"), ("Ages?", "SELECT years FROM pets"))
    prepared = prepare(file, *FLAGS, "--reward", write("sql.py", SQL))
    assert prepared.truths == ["SELECT name FROM pets"]
    assert prepared.rows[0]["prompt"] == [{"role": "user", "content": f"{SCHEMA}\nNames?"}]
    assert "scored 0" in prepared.reasons["line 2"]
    assert "--reward sql.py" in prepared.printed
    assert check(prepared.path, "--reward", "sql.py")["ok"]


def test_the_function_says_whether_two_annotations_of_one_prompt_conflict(prepare):
    same = [("Old?", f"SELECT name FROM pets WHERE age > {age}") for age in (4, 5)]
    different = [("Young?", f"SELECT name FROM pets WHERE age < {age}") for age in (4, 10)]
    prepared = prepare(queries(*same, *different), *FLAGS, "--reward", write("sql.py", SQL))
    assert [entry["kind"] for entry in prepared.left_out] == ["duplicate", "conflict", "conflict"]


def test_a_format_that_the_function_wants_is_stated(prepare, refused):
    flags = queries(("Names?", "SELECT name FROM pets")), *FLAGS, "--reward", write("sql.py", SQL)
    flags += "--reward-kwargs", '{"fence": "SQL: "}'
    assert "--answer-format" in refused(*flags)
    [row] = prepare(*flags, "--answer-format", "SQL: {answer}").rows
    assert row["extra_info"]["oracle"] == "SQL: SELECT name FROM pets"


def test_a_worked_solution_is_the_oracle_unless_it_arrives_elsewhere(prepare, check):
    steps = ["Six and 14 make 20", "Add them up.", "The answer is 13."]
    file = records(*({"question": f"Sum {n}?", "steps": text, "answer": 20} for n, text in enumerate(steps)))
    prepared = prepare(file, "--field", "solution=steps", "--reward", write("last.py", LAST_WORD.format(1.0)))
    oracles = [row["extra_info"]["oracle"].split() for row in prepared.rows]
    assert oracles == [steps[0].split(), [*steps[1].split(), "20"], ["20"]]
    assert "1 kept, wrong working" in prepared.printed
    assert check(prepared.path, "--reward", "last.py")["ok"]


def test_a_score_above_the_full_one_asks_for_it(prepare, refused):
    flags = records({"question": "?", "answer": 1}), "--reward", write("ten.py", LAST_WORD.format(10.0))
    assert "--full-score" in refused(*flags)
    assert len(prepare(*flags, "--full-score", 10).rows) == 1


@pytest.mark.parametrize("annotation", [7, [1, 2], {"tests": ["a"], "limit": 2}])
def test_the_annotation_keeps_its_type(prepare, annotation):
    reward = write("same.py", f"def compute_score(ground_truth, **_): return float(ground_truth == {annotation!r})")
    file = records({"question": "?", "answer": annotation, "oracle": "text"})
    assert prepare(file, "--reward", reward).truths == [annotation]
