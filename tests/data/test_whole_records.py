"""`orarl data prepare` reads all of a record, or says what it did not read."""

import json

import pytest

from tests.data.test_records import KEEP, SPANS, records, write

MATH, QA = ("--task", "math"), ("--task", "video_qa", *KEEP)


def questions(prepared):
    return [row["extra_info"]["question"] for row in prepared.rows]


@pytest.mark.parametrize(
    ("options", "texts"),
    [
        (["A)-7", "B).25"], ["-7", ".25"]),
        (["(A) -7", "(B): 7"], ["-7", "7"]),
        (["A - -7", "B.) 7"], ["-7", "7"]),
        (["-7", "7", None], ["-7", "7"]),
        ("['-7' '7']", ["-7", "7"]),
        ([{"label": "A", "text": "-7"}, {"label": "B", "text": "7"}], ["-7", "7"]),
        ("A) -7 B) 7", ["-7", "7"]),
        ({"text": ["-7", "7"], "label": ["A", "B"]}, ["-7", "7"]),
    ],
)
def test_an_option_keeps_its_sign_and_its_point(prepare, options, texts):
    prepared = prepare(records({"question": "?", "video": "a.mp4", "options": options, "answer": "A"}), *QA)
    assert questions(prepared) == [f"?\nA. {texts[0]}\nB. {texts[1]}"]


@pytest.mark.parametrize("is_inline", [False, True])
def test_an_answer_must_agree_with_the_options(prepare, is_inline):
    options = ["a cup", "a fork", "Both A and B"]
    answers = {"B. A fork.": "B", "C) Both A and B": "C", "a cup": "A", "A. a fork": "differs from its option A"}
    answers |= {"D": "none of its 3 options", "(A) and (C)": "names several", "A. a cup, B. a fork": "names several"}
    listed = " A. a cup B. a fork C. Both A and B. Pick one." if is_inline else ""
    rows = [
        {"question": f"Which, {n}?{listed}", "video": "a.mp4", "answer": answer, "options": None if listed else options}
        for n, answer in enumerate(answers)
    ]
    prepared = prepare(records(*rows), *QA)
    assert prepared.truths == ["B", "C", "A"]
    for entry, reason in zip(prepared.left_out, list(answers.values())[3:], strict=True):
        assert reason in entry["reason"]


@pytest.mark.parametrize(
    ("question", "answer"),
    [
        ("A. cat, B. dog, or C. cow?", "B. dog"),
        ("Which?\nA.cat\nB.dog", "B. dog. It barks."),
        ("Person A: Hi. Person B: Bye. Who leaves? (a) both (b) none (c) one", "C"),
    ],
)
def test_options_in_a_sentence_do_not_cost_a_right_row(prepare, check, question, answer):
    prepared = prepare(records({"question": question, "video": "a.mp4", "answer": answer}), *QA)
    assert prepared.truths == [answer[0]]
    assert check(prepared.path, "--skip-media")["ok"]


def test_a_number_in_maths_may_be_an_option_s_place(prepare, refused):
    file = records({"question": "6 times 7?", "choices": [36, 48, 42], "answer": 2})
    assert "--option-numbers from-0, from-1 or text" in refused(file, *MATH)
    assert prepare(file, *MATH, "--option-numbers", "from-1").truths == [r"\boxed{B}"]
    [row] = prepare(file, *MATH, "--option-numbers", "from-0").rows
    assert row["reward_model"]["ground_truth"] == r"\boxed{C}"
    assert "end with the right option's letter" in row["prompt"][0]["content"]


def test_a_solution_alone_needs_one_final_answer(prepare):
    solutions = [r"So $x=\boxed{3}$ or $x=\boxed{8}$.", r"The sum is \boxed{3}. The product is \boxed{8}."]
    prepared = prepare(records(*({"problem": text[:4], "solution": text} for text in solutions)), *MATH)
    assert prepared.truths == solutions[:1]
    assert "also boxes '3'" in prepared.reasons["line 2"]


def test_the_prompt_asks_for_the_mark_that_the_oracle_has(prepare):
    rows = [
        {"problem": "a", "solution": "<answer> 3 </answer>"},
        {"problem": "b", "solution": "Count.<answer>3</answer>"},
    ]
    first, second = prepare(records(*rows), *MATH).rows
    assert (first["reward_model"]["ground_truth"], first["prompt"][0]["content"][-10:]) == (r"\boxed{3}", r"\boxed{42}")
    assert second["prompt"][0]["content"].endswith("<answer>42</answer>")


def test_a_body_joins_its_question_and_every_unused_column_is_named(prepare):
    record = {"Body": "Al has 3.", "Question": "How many?", "prompt": "x", "Answer": 3, "Equation": "3", "ID": 1}
    prepared = prepare(records(record, record | {"Body": "Al has 4.", "late": 1}), *MATH)
    assert questions(prepared) == ["Al has 3.\nHow many?", "Al has 4.\nHow many?"]
    assert prepared.manifest["sources"][0]["unused_columns"] == ["equation", "id", "late", "prompt"]
    assert "Columns that were not used: equation, id, late, prompt." in prepared.printed
    renamed = prepare("a.jsonl", *MATH, "--field", "question=prompt", "--ignore", "body")
    assert (questions(renamed), renamed.manifest["sources"][0]["unused_columns"][:2]) == (["x"], ["body", "equation"])


@pytest.mark.parametrize("column", ["hint", "start_frame", "offset", "image_2"])
def test_a_column_that_may_change_the_meaning_stops_the_command(prepare, refused, column):
    file = records({"question": "a jump", "video": "a.mp4", "answer": [1, 2], column: "7"})
    assert f"line 1: its column `{column}` may hold" in refused(file, *SPANS)
    assert prepare(file, *SPANS, "--ignore", column).truths == ["[[1, 2]]"]
    assert "--ignore names the column other" in refused(file, *SPANS, "--ignore", column, "--ignore", "other")


def test_a_repeat_with_another_span_is_another_window(prepare):
    lines = ["v 1 2##a door opens.", "v 0 0##a cat", "v 8 9##a door opens.", "v 1 2##a door opens."]
    prepared = prepare(write("a.txt", "\n".join(lines)), *KEEP)
    assert prepared.truths == ["[[1, 2], [8, 9]]", "[[0, 0]]"]
    assert prepared.reasons == {"line 4": "duplicate: it repeats a.txt, line 1"}
    assert "1 kept, merged. For example, a.txt, line 3" in prepared.printed
    assert "1 kept, empty span" in prepared.printed


@pytest.mark.parametrize(
    ("separator", "ends", "flags", "expected"),
    [
        (";", ["7,25", "4,125", "1.300"], (), [7.25, 4.125, 1300]),
        (",", ['"7,25"', '"4,125"'], (), [7.25, 4.125]),
        (";", ["7.25", "4,125", "1.300"], (), [7.25, 4125, 1.3]),
        (",", ["1.300"], (), [1.3]),
        (";", ["4,125"], ("--decimal-mark", "comma"), [4.125]),
        (";", ["4,125"], (), "4,125 may have decimals or thousands"),
        (",", ['"3,7"', "3.142"], (), "3.142 may have decimals or thousands"),
        (";", ["7,25 s", "4,125 s"], (), [7.25, 4.125]),
        (";", ["1.300"], (), "--decimal-mark comma or point"),
    ],
)
def test_the_rest_of_a_table_shows_what_a_mark_means(prepare, refused, separator, ends, flags, expected):
    rows = [["question", "video", "start", "end"], *([f"q{n}", "a.mp4", "0", end] for n, end in enumerate(ends))]
    file = write("a.csv", "\n".join(map(separator.join, rows)))
    if isinstance(expected, str):
        assert expected in refused(file, *SPANS, *flags)
    else:
        assert [json.loads(truth)[0][1] for truth in prepare(file, *SPANS, *flags).truths] == expected


def test_a_comma_in_maths_is_a_decimal_mark_only_where_the_file_or_the_user_says_so(prepare, refused):
    semicolons = write("a.csv", "question;answer\na;2,5\nb;1 250\nc;1,125")
    assert prepare(semicolons, *MATH).truths == [r"\boxed{2.5}", r"\boxed{1250}", r"\boxed{1.125}"]
    commas = write("b.csv", 'question,answer\na,"2,5"')
    assert "line 2: 2,5 may be one number or a list of two" in refused(commas, *MATH)
    assert prepare(commas, *MATH, "--decimal-mark", "point").truths == [r"\boxed{2, 5}"]
    lines = records({"question": "a", "answer": "2,5"})
    assert "2,5 was read as a list of two numbers" in prepare(lines, *MATH).printed
    assert prepare(lines, *MATH, "--decimal-mark", "comma").truths == [r"\boxed{2.5}"]


def test_check_finds_the_best_constant_answer(prepare, check):
    box = [0, 0, 1000, 1000]
    rows = [{"task": "mc", "question": str(n), "video": "a.mp4", "answer": "BBBC"[n]} for n in range(4)]
    rows += [
        {"task": "stvg", "question": str(n), "video": "a.mp4", "answer": {"time": [n, n + 1], "boxes": [box]}}
        for n in (0, 10, 20, 30)
    ]
    path = prepare(records(*rows), *KEEP).path
    found = check(path, "--skip-media")["constant_answers"]
    assert found["video_qa"] == {"answer": "<answer>B</answer>", "score": 0.75, "rows": 4}
    assert found["spatial_temporal_grounding"]["score"] == 0.25
    published = check(path, "--skip-media", "--reward-kwargs", '{"close_loopholes": false}')["constant_answers"]
    assert published["spatial_temporal_grounding"]["score"] > 0.8


@pytest.mark.parametrize(
    ("body", "kind", "reason"),
    [("return float('inf')", "reward_failed", "must be a finite number"), ("exit()", "reward_failed", "called exit()")],
)
def test_a_reward_function_that_gives_no_score_is_a_fault(prepare, check, body, kind, reason):
    path = prepare(records({"question": "a", "answer": 1}), *MATH).path
    report = check(path, "--reward", write("reward.py", f"def compute_score(**_):\n    {body}\n"))
    assert reason in report["faults"][kind]["examples"][0]
