import json
import re
from dataclasses import replace

import pandas
import pytest

from orarl import OraRLError
from orarl.config.objective import OfflineSettings
from orarl.samples.demonstrations import read_demonstrations
from orarl.training.demonstration_stream import DemonstrationStream
from tests.stepping import make_encoder
from tests.tiny_model import make_tokenizer

ROWS = [
    {"prompt": "Café, or tea?", "response": 'Say "tea";\nthen\u2028go.', "weight": 0.5, "origin": "book"},
    {"prompt": "Six times seven?", "response": "42"},
]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)
TABLE = pandas.DataFrame(ROWS)
CHATS = [
    {"messages": [{"role": "user", "content": r["prompt"]}, {"role": "assistant", "content": r["response"]}]}
    | {key: r.get(key) for key in ("weight", "origin")}
    for r in ROWS
]


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return [replace(row, where="") for row in read_demonstrations(tmp_path / name)]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("bom.jsonl", LINES.replace("}\n", "}\r\n\r\n").encode("utf-8-sig")),
        ("wide.JSONL", LINES.encode("utf-16")),
        ("typed.jsonl", LINES.replace('"42"', "42").replace("0.5", '"0.5"').replace("prompt", "Prompt")),
        ("array.json", json.dumps(ROWS, indent=2)),
        ("chats.jsonl", "\n".join(map(json.dumps, CHATS))),
        ("spaced.csv", TABLE.to_csv(sep="|", quoting=1, index=False).replace("|", ", ")),
        ("plain.csv", TABLE.to_csv()),
        ("excel.csv", ("Answers;;;\n\n" + TABLE.to_csv(sep=";", index=False) + ";;;\n").replace("\n", "\r\n")),
        ("tabs.tsv", TABLE.rename(columns=str.upper).to_csv(sep="\t", index=False).encode("utf-16")),
        ("table.parquet", TABLE.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_files_as_people_save_them_read_alike(tmp_path, name, content):
    rows = read(tmp_path, name, content)
    assert [(r.prompt[0]["content"], r.response, r.weight, r.origin) for r in rows] == [
        (row["prompt"], row["response"], row.get("weight"), row.get("origin")) for row in ROWS
    ]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", LINES + '{"prompt": "torn', "a.jsonl, line 3: this is not valid JSON"),
        (
            "a.jsonl",
            LINES + '\n{"prompt": "?", "answer": "a"}',
            "line 4: it has no `response`. Its fields are prompt, answer",
        ),
        ("a.jsonl", '{"response": "a"}', "line 1: it has no `prompt`"),
        ("a.jsonl", '{"prompt": "?", "response": "a", "weight": -1}', "line 1: `weight` must be a finite number"),
        ("a.jsonl", '{"prompt": "?", "response": "a", "finished": "soon"}', "`finished` must be true or false"),
        ("a.jsonl", '{"prompt": "?", "response": "a", "images": ["a.png"]}', "has images, but .* text only"),
        (
            "a.jsonl",
            '{"prompt": "?", "response": "a", "orarl_format": 2}',
            "has orarl_format 2, but this orarl reads 1",
        ),
        ("a.jsonl", '{"messages": [{"role": "user", "content": "?"}]}', "end with the assistant's answer"),
        ("a.json", '[{"prompt": "?", "response": "a"}, 3]', "item 2 of the array on line 1: it must hold an object"),
        ("a.csv", 'prompt;response;weight\n?;"a\nb";1\n?;a;0,5', "line 4: `weight` must be .* not '0,5'"),
        ("a.csv", "prompt,response\n?,a, b", "line 2: it has more cells than the header"),
        ("a.csv", 'prompt,response\n?,"a\n?,b', "line 2 is not valid CSV"),
        ("a.csv", "question,answer\n?,a", "line 2: it has no `prompt`. Its fields are question, answer"),
        ("a.csv", "prompt,response\ncafé,a".encode("cp1252"), "a.csv is not valid utf-8, near"),
        ("a.parquet", LINES, "not a valid Parquet file"),
        ("a.xlsx", "", "must end in"),
    ],
)
def test_a_fault_names_its_place(tmp_path, name, content, message):
    with pytest.raises(OraRLError, match=message):
        read(tmp_path, name, content)


def load(tmp_path, rows, seed=None, **settings):
    (tmp_path / "a.json").write_text(json.dumps([{"prompt": "?", "response": "a"} | row for row in rows]))
    settings = OfflineSettings(**{"path": str(tmp_path / "a.json")} | settings)
    return DemonstrationStream(settings, make_encoder(), prompts_per_step=3, seed=seed)


def test_a_row_s_weight_overrides_its_origin_s_unless_that_is_0(tmp_path):
    rows = [{}, {"origin": "book"}, {"origin": "book", "weight": 3}, {"origin": "web", "weight": 3}, {"weight": 0}]
    stream = load(tmp_path, rows, weight=0.5, origin_weights={"book": 2, "web": 0})
    assert [row.weight for row in stream.for_step(1)[0]] == [0.5, 2, 3]
    assert "beside 2 silenced" in stream.describe()[0][1]


def test_only_a_finished_answer_ends_the_turn_and_only_once(tmp_path):
    rows = [{}, {"response": "a<end>"}, {"finished": False}, {"response": "", "orarl_format": 1}]
    examples = load(tmp_path, rows, batch_size=4).for_warm_up(0)
    assert [make_tokenizer().decode(example.response) for example in examples] == ["a<end>", "a<end>", "a", "<end>"]
    assert make_tokenizer().decode(examples[0].prompt) == "<turn>?<end><turn>"


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        ([{"response": "too long"}], {}, "item 1 .* takes 13 tokens, over .* = 10"),
        ([{"response": "a<end>b"}], {}, "ends the model's turn before its own end"),
        (
            [{"origin": "books"}],
            {"origin_weights": {"book": 0}},
            "names book, which is no origin .* Did you mean books",
        ),
        ([], {}, "holds no demonstration"),
        ([], {"path": "absent.jsonl"}, "Cannot read absent.jsonl: No such file"),
    ],
)
def test_what_cannot_train_is_refused(tmp_path, rows, settings, message):
    with pytest.raises(OraRLError, match=message):
        load(tmp_path, rows, **settings)


def test_the_stream_passes_over_every_row_and_can_be_entered_anywhere(tmp_path):
    def weights(steps, **settings):
        stream = load(tmp_path, [{"weight": weight} for weight in range(1, 8)], **settings)
        return [row.weight for step in steps for row in stream.for_step(step)[0]]

    assert weights([3]) == weights([1], warmup_steps=2) == [7, 1, 2]
    shuffled = weights(range(1, 8), seed=0)
    assert [sorted(shuffled[start : start + 7]) for start in (0, 7, 14)] == [list(range(1, 8))] * 3
    assert shuffled[:7] != shuffled[7:14]
    assert weights([5], seed=0) == shuffled[12:15] != weights([5], seed=1)


def test_every_part_of_a_record_trains_or_is_refused_by_name(tmp_path):
    def trained(record):
        (tmp_path / "a.jsonl").write_text(json.dumps(record))
        stream = DemonstrationStream(OfflineSettings(path=str(tmp_path / "a.jsonl")), make_encoder(200), 1, None)
        example = stream.for_warm_up(0)[0]
        return make_tokenizer().decode([*example.prompt, *example.response])

    question, answer = {"role": "user", "content": "six sevens"}, {"role": "assistant", "content": "42"}
    whole = trained({"messages": [question, answer | {"reasoning_content": "multiply"}]})
    assert re.search("six sevens.*<think>.*multiply.*</think>.*42", whole, re.DOTALL)
    whole = trained({"system": "in french", "prompt": "translate", "input": "morning", "response": "matin"})
    assert re.search("in french.*translate.*morning.*matin", whole, re.DOTALL)
    for part in ("tool_calls", "audio"):
        with pytest.raises(OraRLError, match=f"line 1: a message has `{part}`"):
            trained({"messages": [question, answer | {part: [{"name": "clock"}]}]})
    for part in ("context", "tools", "video"):
        with pytest.raises(OraRLError, match=f"line 1: .*{part}"):
            trained({"prompt": "?", "response": "a", part: "more"})
