import json

import pandas
import pytest

from tests.e2e.installing import build_wheel
from tests.verl_data import gsm8k_row


@pytest.fixture(scope="session")
def wheel(tmp_path_factory):
    return build_wheel(tmp_path_factory.mktemp("wheel"))


@pytest.fixture
def gsm8k(tmp_path, shared_file):
    """A folder with the real train.parquet and val.parquet."""
    for split in ("train", "val"):
        records = map(json.loads, shared_file(f"data/gsm8k-{split}.jsonl").read_text().splitlines())
        rows = [gsm8k_row(record["question"], record["answer"], index) for index, record in enumerate(records)]
        pandas.DataFrame(rows).to_parquet(tmp_path / f"{split}.parquet")
    return tmp_path
