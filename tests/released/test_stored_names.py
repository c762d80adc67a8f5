"""Golden values from a2df84b, of all that is stored or seeds random numbers. Renaming code must not change them."""

import json
from types import SimpleNamespace

import pytest

from reeltune.common import rng
from reeltune.common.causal.kv_cache import Window
from reeltune.common.causal.shots import Blocks
from reeltune.common.causal.stream import StreamingConfig
from reeltune.common.data import cache
from reeltune.common.data.batch import uniform
from reeltune.common.data.rows import MediaInfo
from reeltune.common.data.store import Segment, joined_key, window_key
from tests.causal import scenes, test_data
from tests.launch import faults
from tests.released import stored


def test_a_key_gives_the_released_random_numbers():
    assert rng.generator(7, 3, "critic noise").initial_seed() == 4788852311604023937
    assert (uniform((7, 3, "sigma"), 5, 2) * 2**24).tolist() == [1187719.0, 12493667.0]


@pytest.mark.parametrize("name", stored.RUNS)
def test_a_run_draws_its_random_numbers_under_the_released_names(name, tmp_path, monkeypatch):
    faults.without_probe(monkeypatch)  # on a CPU, the release had none
    with stored.random_keys() as keys:
        stored.train(stored.unpack(tmp_path, "a2df84b"), stored.HERE.parents[1] / "recipes", name, stored.CONTINUED)
    assert sorted(keys) == json.loads((stored.HERE / "a2df84b" / "random_keys.json").read_text())[name]


def test_cache_entries_keep_their_keys():
    encoder = SimpleNamespace(video_identity="vae", spec=SimpleNamespace(fps=16))
    clip = MediaInfo(None, "digest", None)
    assert cache.key("text", "umt5", "a café") == "b54e544f1f03d2f6751f13bc5dbd5282"
    assert window_key(encoder, {"video": clip}, (9, 32, 48), 4) == "9d86b7f1847bfd5091cdc2717fd2a9d5"
    assert joined_key(encoder, [Segment(clip, 2, 9)], 32, 48) == "b0f4514d7066cc8f2deda1ac6a3b9185"


def test_multi_shot_samples_keep_their_keys(tmp_path):
    """The keys order the data, and the fingerprint is a hash of them."""
    scenes.write(tmp_path / "data", "first", [("A", None), ("B b", None)])
    scenes.write(tmp_path / "data", "second", [("C", None)])
    assert test_data.prepare(tmp_path, prompts_only=True).fingerprint == "a107ab45ee51ea5e20e219ce8b778d96"


def test_a_causal_export_keeps_its_fields():
    settings = StreamingConfig(Blocks(3, True), Window(12, 3, True), 5.0, "Cut. ", True, (1.0, 0.5), 8, 2.0)
    fields = {
        "blocks": {"frames": 3, "lone_first": True},
        "window": {"frames": 12, "sink": 3, "shot_sink": True},
        "shift": 5.0,
        "scene_cut_prefix": "Cut. ",
        "start_image": True,
        "sigmas": (1.0, 0.5),
        "steps": 8,
        "guidance": 2.0,
    }
    assert settings.metadata() == {"causal": fields}
    assert StreamingConfig.read({"causal": fields}) == settings
