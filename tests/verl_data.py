"""Rows in the layouts that verl's own data scripts write."""

GSM8K_INSTRUCTION = 'Let\'s think step by step and output the final answer after "####".'


def row(data_source, question, truth, /, **extra_info):
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": question}],
        "ability": "math",
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": extra_info,
    }


def gsm8k_row(question, solution, index):
    truth = solution.rpartition("#### ")[2].replace(",", "")
    extra_info = {"split": "train", "index": index, "answer": solution, "question": question}
    return row("openai/gsm8k", f"{question} {GSM8K_INSTRUCTION}", truth, **extra_info)


# Each with the oracle that it should get.
STOCK_ROWS = [
    (gsm8k_row("600 twice?", "2*600=<<2*600=1200>>1200\n#### 1,200", 0), "2*600=<<2*600=1200>>1200\n#### 1,200"),
    (row("DigitalLearningGmbH/MATH-lighteval", "Half?", r"\frac{1}{2}", index=1), r"\boxed{\frac{1}{2}}"),
    (row("math_dapo", "17 twice?", "34", index=2), "Answer: 34"),
    (
        row("hiyouga/geometry3k", "Find x.", r"2 \sqrt { 5 }", index=3, answer=r"2 \sqrt { 5 }", question="Find x."),
        r"<think></think>\boxed{2 \sqrt { 5 }}",
    ),
]
