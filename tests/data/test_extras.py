"""Extra dataset columns in batches and sample prompts. A clip's grey level says which row it came from."""

import csv
import json
from contextlib import nullcontext

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from reeltune.common.data import extras
from reeltune.common.data.rows import CsvCell
from reeltune.common.errors import UserError
from tests.data.helpers import Encoder, clip, embed, prepare

COLUMNS = {
    "reward": [0.5, -1.0, 1e-3],
    "label": [3, 0, 2**24 - 1],
    "action": [[[1.0, 2.0]], [[3.0, 4.5]], [[5.0, 6.0]]],
    "style": ["007", "NA", "[slow] pan"],
}


@pytest.fixture
def folder(tmp_path):
    for number in range(3):
        clip(tmp_path / "data", f"{number}.mp4", None, 50 * number)
    return tmp_path / "data"


def records(**columns):
    return [{"video": f"{n}.mp4", "caption": f"clip {n}"} | {k: v[n] for k, v in columns.items()} for n in range(3)]


def write(folder, layout, rows):
    if layout == "csv":
        with (folder / "metadata.csv").open("w", newline="") as file:
            csv.writer(file).writerows([rows[0], *(row.values() for row in rows)])
    elif layout == "jsonl":
        (folder / "metadata.jsonl").write_text("\n".join(map(json.dumps, rows)))
    elif layout == "parquet":
        pq.write_table(pa.Table.from_pylist(rows), folder / "metadata.parquet")
    else:
        for row in rows:
            (folder / row["video"]).with_suffix(".json").write_text(json.dumps(row))
    return folder


def assert_has_its_rows_values(batch):
    rows = (batch.latents[:, 0, 0, 0, 0] / 50).round().long().tolist()
    assert batch.extra.keys() == COLUMNS.keys()
    assert batch.extra["style"] == [COLUMNS["style"][row] for row in rows]
    for name in ("reward", "label", "action"):
        torch.testing.assert_close(batch.extra[name], torch.tensor(COLUMNS[name]).float()[rows], rtol=0, atol=0)


@pytest.mark.parametrize("layout", ["csv", "jsonl", "parquet", "sidecars"])
def test_training_evaluation_and_probe_batches_carry_their_rows_values(tmp_path, folder, layout):
    clips = prepare(
        tmp_path, write(folder, layout, records(**COLUMNS)), columns=tuple(COLUMNS), batch_size=3, holdout=1
    )
    assert clips.extra_shapes == {"reward": (), "label": (), "action": (1, 2), "style": None}
    with clips.probe():
        [largest] = clips.at(1)
    assert len(set(largest.names)) == 1 and not clips.probing
    for batch in [*clips.at(1), *clips.at(2), largest, *(batch for batch, _ in clips.at_fixed_noise())]:
        assert_has_its_rows_values(batch)


def test_a_recipes_own_dataset_is_trained_on_with_its_mapped_columns(tmp_path, folder):
    import datasets

    dataset = datasets.Dataset.from_list(records(**COLUMNS)).filter(lambda row: row["reward"] > 0)
    dataset = dataset.map(lambda row: {"video": str(folder / row["video"]), "twice": 2 * row["reward"]})
    clips = prepare(tmp_path, [], columns=("twice",), dataset=dataset, batch_size=2)
    [batch] = clips.at(1)
    by_level = dict(zip(batch.latents[:, 0, 0, 0, 0].tolist(), batch.extra["twice"].tolist(), strict=True))
    assert by_level == pytest.approx({0: 1.0, 100: 2e-3})
    with pytest.raises(UserError, match="no rows"):
        prepare(tmp_path, [], dataset=dataset.filter(lambda row: False))
    with pytest.raises(UserError, match="--repeats"):
        prepare(tmp_path, [], dataset=dataset, repeats=(2,))


def test_a_column_enters_the_fingerprint_only_when_asked_for_and_never_the_cache(tmp_path, folder):
    def fingerprint(layout, rows, columns=()):
        [index.unlink() for index in folder.glob("metadata.*")]
        return prepare(tmp_path, write(folder, layout, rows), encoder, columns=columns).fingerprint

    encoder = Encoder()
    plain = fingerprint("csv", records())
    assert fingerprint("csv", records(reward=[1, 2.5, 3])) == plain
    asked = fingerprint("csv", records(reward=[1, 2.5, 3]), ("reward",))
    assert fingerprint("parquet", records(reward=[1, 2.5, 3])[::-1], ("reward",)) == asked != plain
    assert fingerprint("csv", records(reward=[2.5, 1, 3]), ("reward",)) != asked
    assert len(encoder.clips) == 3


def test_copies_of_a_clip_that_differ_in_a_column_keep_their_order_in_a_reordered_file(tmp_path, folder):
    rows = [{"video": "0.mp4", "caption": "same", "reward": reward} for reward in range(5)]
    orders = []
    for listed in (rows, rows[::-1]):
        [batch] = prepare(tmp_path, write(folder, "jsonl", listed), columns=("reward",), batch_size=5).at(1)
        orders.append(batch.extra["reward"].tolist())
    assert orders[0] == orders[1] and sorted(orders[0]) == list(range(5))


@pytest.mark.parametrize(
    ("layout", "cells", "message"),
    [
        ("csv", [1, "", 3], "is empty"),
        ("jsonl", [1, None, 3], "is empty"),
        ("csv", [1, "n/a", 3], "holds the text 'n/a', but .*row 1 holds the number 1"),
        ("jsonl", [1, "2", 3], "holds the text '2'"),
        ("csv", [[1, 2], [1], [3, 4]], r"holds a list of shape \[1\], but .* shape \[2\]"),
        ("jsonl", [[[1]], [[1], [2, 3]], [[1]]], "holds lists of different lengths"),
        ("csv", [[1, 2], "[1 2]", [3, 4]], "holds .* not a JSON list"),
        ("jsonl", [[1], ["a"], [1]], r"holds \['a'\]"),
        ("jsonl", [[1], [], [1]], r"holds \[\]"),
        ("jsonl", [1, {"a": 1}, 1], "holds {'a'"),
        ("csv", [1, 2**70, 1], "holds .* 64-bit"),
        ("parquet", [1, 2**24 + 1, 1], "holds 16777217, which float32 would round"),
        ("jsonl", [1, 2**63 - 1, 1], "holds .* which float32 would round"),
        ("csv", [1, "nan", 3], "holds NaN"),
        ("parquet", [[1.0], [float("inf")], [3.0]], "holds NaN, infinity"),
        ("jsonl", [1, 1e300, 3], "holds .* too large for float32"),
    ],
)
def test_a_bad_cell_is_named_before_anything_is_encoded(tmp_path, folder, layout, cells, message):
    with pytest.raises(UserError, match=rf"metadata\.{layout}, row 2, column `x` {message}"):
        prepare(tmp_path, write(folder, layout, records(x=cells)), encoder := Encoder(), columns=("x",))
    assert encoder.loads == []


def test_a_missing_column_is_named(tmp_path, folder):
    rows = records(reward=[1, 2, 3])
    del rows[1]["reward"]
    with pytest.raises(UserError, match=r"1\.(json|mp4) has no column `reward`"):
        prepare(tmp_path, write(folder, "sidecars", rows), columns=("reward",))
    with pytest.raises(UserError, match=r"metadata\.csv.* has no column .?reward"):
        prepare(tmp_path, write(folder, "csv", records()), columns=("reward",))
    with pytest.raises(UserError, match=r'columns=\("reward",\)'):
        prepare(tmp_path, folder, columns="reward")


@given(arrays(np.float32, array_shapes(min_dims=0, max_side=3), elements=st.floats(-(2**99), 2**99, width=32)))
def test_numbers_survive_a_csv_cell(array):
    parsed = extras.parse(CsvCell(str(array.tolist())), "")
    assert parsed.dtype == np.float32 and np.array_equal(parsed, array)


def test_which_csv_cells_are_numbers():
    numbers = {"0": 0, "-3": -3, " +2 ": 2, ".5": 0.5, "5.": 5, "1E2": 100, "True": 1, "false": 0}
    assert {cell: extras.parse(CsvCell(cell), "").item() for cell in numbers} == numbers
    for cell in ("007", "1_000", "0x10", "1,5", "1.2.3", "e", "[a]", "none"):
        assert extras.parse(CsvCell(cell), "") == cell


def test_sample_prompts_take_values_from_their_table_or_from_a_clip(tmp_path, folder):
    def prompts(table=None):
        (path := tmp_path / "prompts.csv").write_text(table or "")
        return prepare(tmp_path, folder, columns=tuple(COLUMNS), prompts=path if table else None).prompts

    write(folder, "jsonl", records(**COLUMNS))
    assert [(p.caption, p.extra["style"], p.extra["label"].tolist()) for p in prompts()] == [
        ("clip 0", ["007"], [3]),
        ("clip 1", ["NA"], [0]),
    ]
    own, borrowed = prompts('caption,reward,label,action,style\nown,2,0.5,"[[0, 1]]",42\nborrowed,,5,,\n')
    assert (own.extra.pop("style"), borrowed.extra.pop("style")) == (["42"], ["NA"])
    for prompt, values in ((own, ([2.0], [0.5], [[[0.0, 1.0]]])), (borrowed, ([-1.0], [5.0], [[[3.0, 4.5]]]))):
        torch.testing.assert_close(list(prompt.extra.values()), list(map(torch.tensor, values)))
    for column, cell, message in [("action", "[1]", r"shape \[1, 2\]"), ("label", "cat", "the text")]:
        with pytest.raises(UserError, match=rf"prompts\.csv, prompt 1, column `{column}` .*{message}"):
            prompts(f"caption,{column}\nwrong,{cell}\n")


def test_an_encoder_may_name_its_text_tensors_as_it_likes(tmp_path, folder):
    class Outside(Encoder):
        def __init__(self, tokens):
            super().__init__()
            self.tokens, self.text_identity = tokens, str(tokens)

        def text(self, device):
            return nullcontext(lambda captions: [{"embeds": embed(caption)[: self.tokens]} for caption in captions])

    write(folder, "jsonl", records(caption=["a", "b b", "c c c"]))
    clips = prepare(tmp_path, folder, Outside(tokens=1), batch_size=3)
    [batch] = clips.at(1)
    assert {name: tensor.shape for name, tensor in batch.conditioning.items()} == {"embeds": (3, 1, 2)}
    assert torch.equal(clips.prompts[0].conditioning["embeds"][0], embed("a")[:1])
    with pytest.raises(UserError, match="`embeds` has the shapes"):
        next(prepare(tmp_path, folder, Outside(tokens=9), batch_size=3).at(1))
