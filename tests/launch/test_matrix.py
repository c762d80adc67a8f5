from importlib.util import find_spec

import pytest

from tests.launch import compare
from tests.launch.harness import CONFIGS, SINGLE
from tests.launch.matrix import HERE, LAYOUTS, MUON_LAYOUTS, RECIPES, WAN, Recipe, slow


def cases():
    for name, recipe in RECIPES.items():
        every = [(layout, sp) for layout in recipe.layouts for sp in recipe.sp_sizes]
        for layout, sp in dict.fromkeys([*recipe.quick, *every]):
            marks = [] if (layout, sp) in recipe.quick else [pytest.mark.exhaustive]
            if layout.startswith("zero") and not find_spec("deepspeed"):
                marks.append(pytest.mark.skip(reason="needs deepspeed"))
            yield pytest.param(recipe, LAYOUTS[layout], sp, marks=marks, id=f"{name}-{layout}-sp{sp}")


@pytest.mark.parametrize(("recipe", "layout", "sp"), list(cases()))
def test_trains_the_same_model_as_one_process(bench, tmp_path, recipe, layout, sp):
    reference = bench.reference(recipe)
    launch = bench.launch(recipe, tmp_path, layout, sp).succeed()
    compare.assert_layout(launch.held, layout, sp, full="--full" in recipe.flags)
    compare.assert_same_training(tmp_path, reference)
    assert "Overriding" not in launch.output
    if recipe is RECIPES["dmd_lora"]:
        assert ("critic has its own copy" in launch.output) == (layout.wrapper == "DeepSpeedEngine")


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs deepspeed")
@pytest.mark.parametrize(("layout", "sp"), [("zero3", 1), slow("zero3_offload", 2), slow("fsdp2", 2), slow("fsdp1", 1)])
def test_a_module_trains_through_a_frozen_transformer(bench, tmp_path, layout, sp):
    recipe = Recipe(HERE / "frozen_base.py", WAN)
    bench.launch(recipe, tmp_path, LAYOUTS[layout], sp).succeed()
    compare.assert_same_training(tmp_path, bench.reference(recipe))


SHARDING = [name for name, layout in LAYOUTS.items() if name not in MUON_LAYOUTS and layout is not SINGLE]


@pytest.mark.parametrize("layout", [name if name == "fsdp2" else slow(name) for name in SHARDING])
def test_muon_is_refused_by_name_where_it_would_be_sharded(bench, tmp_path, layout):
    launch = bench.launch(RECIPES["feature_head"], tmp_path, LAYOUTS[layout])
    launch.processes[0].join(120)
    launch.kill()  # as a launcher would
    assert launch.processes[0].exitcode == 1 and "Traceback" not in launch.output
    assert launch.output.count("Muon cannot train transformer under") == 1 and "parameters train" not in launch.output


def test_every_shipped_config_is_in_the_matrix_and_the_default_suite():
    assert {layout.yaml for layout in LAYOUTS.values()} == set(CONFIGS.iterdir())
    quick = {layout for recipe in RECIPES.values() for layout, _ in recipe.quick}
    assert quick >= {"ddp", "fsdp2", "hsdp", "fsdp1", "zero2", "zero3", "zero3_offload"}
