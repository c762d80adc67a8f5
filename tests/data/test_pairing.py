"""Which files are samples, and which caption, mask and control video each gets. No file is decoded here."""

import json
import os
import tarfile
import unicodedata

import pytest
from hypothesis import given
from hypothesis import strategies as st

from reeltune.common.data.layouts import ReadOptions, read_source
from reeltune.common.data.rows import MASK, Uncaptioned, frame_files
from reeltune.common.data.source import Source
from reeltune.common.errors import UserError
from tests.data.layouts import save


def read(root, *names, media=(MASK,), at="", options=None, **settings):
    """The rows of a folder with these files, by relative name. A text file holds its own name."""
    for name in names:
        save(root / name, name)
    source = Source(str(root / at), **{key: str(root / value) for key, value in settings.items()})
    rows = read_source(source.path, ReadOptions(media_columns=media, source=source, **options or {}), root / ".cache")
    return {os.path.relpath(row.name, root): row for row in rows}


def paired(rows, root, column=MASK):
    """The file of each row that --trigger would train on."""
    return {
        name: os.path.relpath(row.media[column].path, root) if column in row.media else None
        for name, row in rows.items()
        if row.error is None or isinstance(row.error, Uncaptioned)
    }


@pytest.mark.parametrize("caption", [["a.txt"], []])
@pytest.mark.parametrize(
    "mask",
    ["a.mask.png", "a.mask.mp4", "a.mp4.mask.png", "A.MASK.PNG", "a-masklabel.png", "a_mask.png", "masks/a.png"],
)
def test_a_mask_goes_to_its_clip_and_is_no_sample(tmp_path, mask, caption):
    rows = read(tmp_path, "a.mp4", *caption, "ab.mp4", "ab.txt", mask)
    assert paired(rows, tmp_path) == {"a.mp4": mask, "ab.mp4": None} and len(rows) == 2
    assert paired(read(tmp_path, at="a.mp4"), tmp_path) == {"a.mp4": mask}
    assert paired(read(tmp_path, options={"data_files": ("a.mp4", "*.txt")}), tmp_path)["a.mp4"] == mask
    assert paired(read(tmp_path, media=()), tmp_path) == {"a.mp4": None, "ab.mp4": None}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("_controls/a.depth.jpg", "ai-toolkit"),
        ("a.depth.png", "depth map of a.png"),
        ("a_depth.mp4", "depth map of a.png"),
        ("a-condlabel.png", "map of a.png"),
        ("depth/a.png", "by its folder it belongs to"),
        ("a_depth_map.png", "depth map of a.png"),
        ("a_openpose.png", "openpose map of a.png"),
        ("conditioning_images/a.png", "by its folder it belongs to"),
        ("gone.mask.png", "no one clip of that name"),
    ],
)
def test_maps_are_rejected_by_name_unless_they_have_a_caption(tmp_path, name, reason):
    rows = read(tmp_path, "a.png", "a.txt", name)
    assert paired(rows, tmp_path) == {"a.png": None} and reason in rows[name].error.reason
    assert paired(read(tmp_path, name[:-3] + "txt"), tmp_path) == {"a.png": None, name: None}


def test_a_picture_of_a_mask_is_a_sample(tmp_path):
    rows = read(tmp_path, "gas.png", "gas.txt", "gas_mask.png", "gas_mask.txt", "ski_mask.png")
    assert paired(rows, tmp_path) == {"gas.png": None, "gas_mask.png": None, "ski_mask.png": None}


def test_two_masks_are_ambiguous_unless_there_are_two_clips(tmp_path):
    rows = read(tmp_path, "a.mp4", "a.txt", "a.mask.png", "a.mask.mp4")
    assert "a.mask.mp4 and a.mask.png could both be" in rows["a.mp4"].error.reason
    assert paired(read(tmp_path, "a.png"), tmp_path) == {"a.mp4": "a.mask.mp4", "a.png": "a.mask.png"}


def test_a_column_comes_before_a_name_and_an_index_keeps_its_sidecar_masks(tmp_path):
    save(tmp_path / "metadata.csv", "video,caption,mask_path\na.mp4,one,m/1.png\nb.mp4,two,\nc.mp4,three,gone.png\n")
    rows = read(tmp_path, "a.mp4", "b.mp4", "c.mp4", "m/1.png", "a.mask.png", "b.mask.png")
    assert paired(rows, tmp_path) == {"a.mp4": "m/1.png", "b.mp4": "b.mask.png"} and len(rows) == 3
    assert "its mask_path: there is no gone.png" in rows["c.mp4"].error.reason


def test_a_column_named_mask_is_the_recipes_if_it_asks_for_it(tmp_path):
    save(tmp_path / "metadata.csv", "video,caption,mask\na.mp4,one,0.5\n")
    rows = read(tmp_path, "a.mp4", options={"extra_columns": ("mask",)})
    assert paired(rows, tmp_path) == {"a.mp4": None} and rows["a.mp4"].extra == {"mask": "0.5"}


def test_a_folder_of_masks_mirrors_the_folders_of_clips(tmp_path):
    names = ("clips/a.mp4", "clips/day/a.mp4", "clips/night/a.mp4", "m/a.png", "m/day/a.jpg", "clips/all.png")
    rows = read(tmp_path, *names, at="clips", mask_path="m", default_mask="clips/all.png")
    wanted = {"clips/a.mp4": "m/a.png", "clips/day/a.mp4": "m/day/a.jpg", "clips/night/a.mp4": "clips/all.png"}
    assert paired(rows, tmp_path) == wanted
    with pytest.raises(UserError, match=r"No file in .*other is named as a clip"):
        read(tmp_path, "other/b.png", at="clips", mask_path="other")
    with pytest.raises(UserError, match="must be a folder"):
        read(tmp_path, at="clips", mask_path="gone")


def test_a_mask_in_a_tar_file_is_read_in_place(tmp_path):
    with tarfile.open(tmp_path / "shard.tar", "w") as archive:
        for name in ("a.mp4", "a.txt", "a.mask.png"):
            archive.add(save(tmp_path / "loose" / name, name), name)
    [row] = read(tmp_path, at="shard.tar").values()
    assert row.media[MASK].open().read() == b"a.mask.png"


def test_sound_goes_to_its_clip_if_the_model_takes_it(tmp_path):
    rows = read(tmp_path, "a.mp4", "a.txt", "a.wav", "b.mp4", "b.audio.flac", "c.mp4", media=("audio",))
    assert paired(rows, tmp_path, "audio") == {"a.mp4": "a.wav", "b.mp4": "b.audio.flac", "c.mp4": None}


LIKE_NAMES = [
    "a",
    "A",
    "a.prompt",
    "a.caption",
    "a.txt",
    "a.1",
    "ab",
    "é",
    unicodedata.normalize("NFD", "é"),
    "ß",
    "ss",
]


@given(st.dictionaries(st.sampled_from(LIKE_NAMES), st.booleans(), min_size=1), st.booleans())
def test_a_sidecar_never_goes_to_a_clip_with_a_like_name(tmp_path_factory, has_sidecars, indexed):
    root = tmp_path_factory.mktemp("like")
    if indexed:
        save(root / "metadata.json", json.dumps([{"video": f"{stem}.mp4"} for stem in has_sidecars]))
    sidecars = [stem + end for stem, has in has_sidecars.items() if has for end in (".txt", ".mask.png")]
    rows = read(root, *(f"{stem}.mp4" for stem in has_sidecars), *sidecars)
    assert {name: row.captions for name, row in rows.items()} == {
        f"{stem}.mp4": (f"{stem}.txt",) * has for stem, has in has_sidecars.items()
    }
    assert paired(rows, root) == {f"{s}.mp4": f"{s}.mask.png" if has else None for s, has in has_sidecars.items()}


def test_a_folder_of_frames_takes_the_caption_beside_it(tmp_path, capsys):
    rows = read(tmp_path, "walk/0.png", "walk/1.png", "walk.txt", "walk.mask.png", "photos/0.png", "photos/1.png")
    assert paired(rows, tmp_path) == {"walk": "walk.mask.png", "photos/0.png": None, "photos/1.png": None}
    assert rows["walk"].captions == ("walk.txt",) and rows["walk"].media["video"].path == str(tmp_path / "walk")
    read(tmp_path, at="walk")
    assert "walk.txt is not read" in capsys.readouterr().err
    assert "walk/0.png" in read(tmp_path, "walk/0.txt")


def test_the_masks_of_frames_are_a_folder_beside_them_and_never_frames(tmp_path):
    rows = read(tmp_path, "walk/0.png", "walk/1.png", "walk.txt", "walk.mask/0.png", "walk.mask/1.png")
    assert paired(rows, tmp_path) == {"walk": "walk.mask"}
    assert "among its frames is 0_depth" in read(tmp_path, "walk/0_depth.png")["walk"].error.reason


@given(st.lists(st.tuples(st.integers(0, 120), st.integers(1, 4)), unique_by=lambda pair: pair[0]))
def test_frames_are_in_the_order_of_their_numbers(tmp_path_factory, numbers):
    root = tmp_path_factory.mktemp("frames")
    names = [f"img_{n:0{digits}}{'_a' * (n % 3)}.{'jpeg' if n % 2 else 'png'}" for n, digits in sorted(numbers)]
    for name in names:
        save(root / name, "")
    assert [os.path.basename(path) for path in frame_files(str(root))] == names


def test_diffsynths_index_names_clips_in_its_train_folder(tmp_path):
    save(tmp_path / "metadata.csv", 'file_name,text\na.mp4,"a kite"\n')
    assert {name: row.captions for name, row in read(tmp_path, "train/a.mp4").items()} == {"train/a.mp4": ("a kite",)}


def test_videox_funs_index_names_the_control_video(tmp_path):
    entry = {"file_path": "train/a.mp4", "control_file_path": "control/a.mp4", "text": "a kite", "type": "video"}
    save(tmp_path / "metadata.json", json.dumps([entry]))
    rows = read(tmp_path, "train/a.mp4", "control/a.mp4", media=("control_video",))
    assert paired(rows, tmp_path, "control_video") == {"train/a.mp4": "control/a.mp4"} and len(rows) == 1


def test_a_list_of_a_folders_pictures_is_not_their_caption(tmp_path):
    save(tmp_path / "train.txt", "train/2.png\ntrain/1.png\n")
    assert paired(read(tmp_path, "train/1.png", "train/2.png"), tmp_path) == {"train/1.png": None, "train/2.png": None}
