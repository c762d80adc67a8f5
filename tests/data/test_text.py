"""What the user typed reaches the model: captions in tables, trigger words, and files of prompts."""

import csv
import io
import json
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.data import captions
from reeltune.common.data.layouts import csv_cells, tables
from reeltune.common.data.rows import Unusable
from reeltune.common.errors import UserError
from tests.causal import test_data
from tests.data.helpers import Encoder, clip, prepare
from tests.data.layouts import save


def read_captions(path, content):
    """Each row's caption, or None where the row is rejected."""

    def caption(record):
        try:
            return None if record.error else record.captions("caption")[0]
        except Unusable:
            return None

    return list(map(caption, tables.read(save(path, content), {"file_name", "caption"}).records))


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (
            'file_name,caption,fps\n0.mp4,a cat, sleeping on a sofa\n1.mp4,a dog, running,\n2.mp4,"Stop" says it,16',
            [None, None, '"Stop" says it'],
        ),
        ("file_name,caption,fps\n0.mp4,cat,sofa\n1.mp4,dog,16\n2.mp4,fox,N/A", [None, "dog", "fox"]),
        ("file_name, caption, fps\n0.mp4, a cat, asleep\n1.mp4, a dog, 16\n2.mp4, a fox, 8", [None, "a dog", "a fox"]),
        ("file_name,caption,style\n0.mp4, a cat, ink\n1.mp4,a dog,oil paint", ["a cat", "a dog"]),
        ('file_name,caption,style\n0.mp4,"a cat" , ink\n1.mp4,a dog, 16', ["a cat", "a dog"]),
        ("caption,file_name\na cat, my clip.mp4\na dog, asleep,1.mp4", ["a cat", None]),
        (
            'file_name,caption\n0.mp4,"Stop, thief" he says\n1.mp4,1,000 5" nails',
            ['"Stop, thief" he says', '1,000 5" nails'],
        ),
    ],
)
def test_a_caption_in_a_csv_is_whole_or_its_row_is_rejected(tmp_path, content, wanted):
    assert read_captions(tmp_path / "a.csv", content) == wanted


@given(
    st.lists(st.lists(st.text('ab ,;"\n', max_size=6), min_size=2, max_size=4), max_size=5),
    st.sampled_from(",;"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_what_pythons_csv_writes_is_read_back(lines, delimiter, quoting):
    csv.writer(out := io.StringIO(), delimiter=delimiter, quoting=quoting, lineterminator="\n").writerows(lines)
    assert csv_cells.parse(out.getvalue(), delimiter) == [cells for cells in lines if "".join(cells).strip()]


def test_a_second_value_under_a_json_key_does_not_replace_the_first(tmp_path):
    with pytest.raises(UserError, match=r"the key 'a\.mp4' has two values"):
        read_captions(tmp_path / "captions.json", '{"a.mp4": ["one"], "a.mp4": ["two"]}')


@pytest.mark.parametrize(
    ("caption", "trigger", "wanted", "with_class"),
    [
        ("[trigger] holds a kite", "SKS", "SKS holds a kite", "man holds a kite"),
        ("a kite for [Trigger], [trigger]", r"\1", r"a kite for \1, \1", "a kite for man, man"),
        ("SKS's kite", "SKS", "SKS's kite", "man's kite"),
        ("TASKS", "SKS", "SKS TASKS", "man TASKS"),
        ("一只SKS在跑", "SKS", "一只SKS在跑", "一只man在跑"),
        ("小白在跑", "小白", "小白在跑", "man在跑"),
        ("これはタマです", "タマ", "これはタマです", "これはmanです"),
        ("철수가 달린다", "철수", "철수가 달린다", "man가 달린다"),
        ("котёнок", "кот", "кот котёнок", "man котёнок"),
        ("रामायण", "राम", "राम रामायण", "man रामायण"),
        (decomposed := unicodedata.normalize("NFD", "Zoë runs"), "Zoë", decomposed, "man runs"),
    ],
)
def test_the_trigger_word_is_in_the_caption_once_in_any_script(caption, trigger, wanted, with_class):
    assert captions.with_trigger(caption, trigger) == wanted
    assert captions.with_trigger(wanted, trigger) == wanted
    assert captions.replace_word(wanted, trigger, "man") == with_class


@pytest.fixture
def prompts_of(tmp_path):
    clip(tmp_path / "data", "a.mp4", "[trigger] holds a kite")

    def prompts(name, content, **flags):
        clips = prepare(tmp_path, tmp_path / "data", Encoder(), prompts=save(tmp_path / name, content), **flags)
        return [(prompt.caption, prompt.latent_shape[1:], prompt.steps) for prompt in clips.prompts]

    return prompts


def test_the_trigger_word_reaches_prompts_or_is_warned_about(prompts_of, capsys):
    found = prompts_of("p.txt", "[trigger] runs\na dog", trigger="SKS")
    assert [caption for caption, *_ in found] == ["SKS runs", "a dog"]
    assert "1 of 2 prompts lack the trigger word SKS, such as 'a dog'" in capsys.readouterr().err
    prompts_of("p.txt", "[trigger] runs")
    assert capsys.readouterr().err.count("has [trigger]") == 2  # of the caption, and of the prompt


MUSUBI_KEYS = {"prompt": "a kite -- high", "width": 96, "height": 64, "frame_count": 5, "sample_steps": 2, "seed": 1}
MUSUBI_LINE = "a kite -- high --w 96 --h 64 --F 5 --s 2 --d 1"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("p.txt", f"# first\n\n{MUSUBI_LINE}\n"),
        ("p.json", json.dumps([MUSUBI_LINE])),
        ("p.json", json.dumps([MUSUBI_KEYS])),
        (
            "p.toml",
            "[prompt]\nwidth = 32\n[[prompt.subset]]\n" + "".join(f"{k} = {v!r}\n" for k, v in MUSUBI_KEYS.items()),
        ),
    ],
)
def test_musubi_tuners_prompt_files(prompts_of, capsys, name, content):
    assert prompts_of(name, content) == [("a kite -- high", (2, 8, 12), 2)]
    assert "seed (--d)" in capsys.readouterr().err


def test_a_table_of_prompts_loses_none(prompts_of):
    assert [caption for caption, *_ in prompts_of("p.json", '{"prompts": ["a", "b"]}')] == ["a", "b"]
    with pytest.raises(UserError, match=r'a quote in the row of "a fox is never closed'):
        prompts_of("p.csv", 'caption,height\n"a fox,32\na dog,32\na cat,32\n')
    with pytest.raises(UserError, match="prompt 1: width is 'wide'"):
        prompts_of("p.txt", "a kite --w wide")


def test_a_prompt_with_commas_in_a_csv_of_one_column_is_whole(prompts_of):
    found = prompts_of("p.csv", 'caption\na cat, asleep, at noon\n"a dog, awake"\n')
    assert [caption for caption, *_ in found] == ["a cat, asleep, at noon", "a dog, awake"]


def test_a_caption_is_not_lost_to_a_second_key_of_its_name(tmp_path):
    assert read_captions(tmp_path / "a.json", '[{"Caption": "one", "caption": "two"}, {"caption": "x"}]') == [None, "x"]
    clip(tmp_path / "data", "a.mp4", None)
    save(tmp_path / "data/a.json", '{"caption": "one", "caption": "two"}')
    with pytest.raises(UserError, match="the key 'caption' has two values"):
        prepare(tmp_path, tmp_path / "data")


def test_the_trigger_word_reaches_a_causal_models_prompts(tmp_path, capsys):
    test_data.two_shots(tmp_path)
    [prompt] = test_data.prepare(tmp_path, prompts=save(tmp_path / "p.txt", "[trigger] runs"), trigger="SKS").prompts
    assert prompt.caption == "SKS runs" and "trigger" not in capsys.readouterr().err.replace(str(tmp_path), "")
