"""Configs that users bring, and bf16."""

import json
from dataclasses import replace
from functools import partial

import pytest
import yaml
from safetensors.torch import load_file

from reeltune.common import data
from tests.launch import compare, faults
from tests.launch.harness import CONFIGS, Layout
from tests.launch.matrix import HERE, LAYOUTS, RECIPES, WAN, slow

FSDP1 = "FullyShardedDataParallel"
WIDE = partial(WAN, attention_head_dim=112, ffn_dim=336)


@pytest.mark.parametrize("name", ["wan_lora", slow("wan_full")])
def test_wrapping_by_size_is_overridden_in_one_line(bench, tmp_path, name):
    recipe = replace(RECIPES[name], model=WIDE, flags=f"{RECIPES[name].flags} --sample-every 0 --eval-every 0")
    layout = Layout(HERE / "size_based_wrap.yaml", 2, FSDP1, 2, 2)
    launch = bench.launch(recipe, tmp_path, layout).succeed()

    model = yaml.safe_load((tmp_path / "config.yaml").read_text())["model"]
    weights = load_file(f"{model}/transformer/diffusion_pytorch_model.safetensors")
    assert weights["blocks.0.attn1.to_q.weight"].numel() > 100_000
    [line] = [line for line in launch.output.splitlines() if "Overriding" in line]
    assert "each transformer block" in line and "use_orig_params" in line
    compare.assert_layout(launch.held, layout, 1, full=name == "wan_full")
    compare.assert_same_training(tmp_path, bench.reference(recipe))


def edited(folder, name, section, **changes):
    config = yaml.safe_load((CONFIGS / f"{name}.yaml").read_text())
    config[section] |= changes
    (folder / "own.yaml").write_text(yaml.safe_dump(config))
    return folder / "own.yaml"


@pytest.mark.parametrize(
    ("base", "changes", "shards"),
    [
        slow("fsdp2", {"fsdp_reshard_after_forward": False, "fsdp_auto_wrap_policy": "NO_WRAP"}, (2, 2)),
        slow("fsdp2", {"fsdp_cpu_ram_efficient_loading": True, "fsdp_activation_checkpointing": True}, (2, 2)),
        slow("fsdp1", {"fsdp_sharding_strategy": "SHARD_GRAD_OP", "fsdp_forward_prefetch": True}, (2, 2)),
        slow("fsdp1", {"fsdp_sharding_strategy": "NO_SHARD"}, (1, 1)),
        slow("fsdp1", {"fsdp_sharding_strategy": "HYBRID_SHARD"}, (2, 2)),
        slow("zero2", {"zero_stage": 1}, (1, 2)),
        slow("zero2", {"offload_optimizer_device": "cpu"}, (1, 2)),
        slow("zero3", {"zero3_init_flag": True, "gradient_accumulation_steps": 8, "gradient_clipping": 9.0}, (2, 2)),
    ],
    ids=str,
)
def test_other_settings_train_the_same_model(bench, tmp_path, base, changes, shards):
    path = edited(tmp_path, base, "fsdp_config" if "fsdp" in base else "deepspeed_config", **changes)
    layout = Layout(path, 2, LAYOUTS[base].wrapper, *shards)
    launch = bench.launch(RECIPES["wan_full"], tmp_path / "run", layout).succeed()
    compare.assert_layout(launch.held, layout, 1, full=True)
    compare.assert_same_training(tmp_path / "run", bench.reference(RECIPES["wan_full"]))


def with_json(folder, config, processes=2):
    (folder / "ds.json").write_text(json.dumps(config))
    own = {"compute_environment": "LOCAL_MACHINE", "distributed_type": "DEEPSPEED", "num_machines": 1}
    own["deepspeed_config"] = {"deepspeed_config_file": str(folder / "ds.json")}
    (folder / "own.yaml").write_text(yaml.safe_dump(own))
    return Layout(folder / "own.yaml", processes)


@pytest.mark.exhaustive
def test_a_deepspeed_json_with_auto_values_and_an_optimizer(bench, tmp_path):
    zero = {"stage": 3, "overlap_comm": True, "reduce_bucket_size": "auto", "stage3_prefetch_bucket_size": "auto"}
    config = {
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 0},
        "bf16": {"enabled": "auto"},
        "optimizer": {"type": "AdamW", "params": {"lr": 1.0}},
        "gradient_clipping": "auto",
        "train_batch_size": "auto",
    }
    launch = bench.launch(RECIPES["wan_lora"], tmp_path / "run", with_json(tmp_path, config)).succeed()
    assert "flags replace its optimizer" in launch.output
    compare.assert_same_training(tmp_path / "run", bench.reference(RECIPES["wan_lora"]))


CPU = {"device": "cpu", "pin_memory": False}


@pytest.mark.parametrize(
    ("zero", "processes"),
    [
        slow({"stage": 3}, 2),
        slow({"stage": 3, "offload_optimizer": CPU, "offload_param": CPU}, 2),
        slow({"stage": 3, "offload_optimizer": CPU, "offload_param": CPU}, 1),
        slow({"stage": 2, "compute_grad_norm": False}, 2),
        slow({"stage": 2, "offload_optimizer": CPU, "round_robin_gradients": True}, 2),
        slow({"stage": 1, "parameter_alignment": True}, 4),
    ],
    ids=str,
)
def test_zero_takes_the_paths_of_a_large_model(bench, tmp_path, zero, processes):
    """Layers larger than a bucket, several flat groups, and the memory probe's discarded update."""
    sizes = {"reduce_bucket_size": 500, "allgather_bucket_size": 500, "sub_group_size": 4000}
    config = {"zero_optimization": zero | sizes | {"stage3_param_persistence_threshold": 100}}
    layout = with_json(tmp_path, config, processes)
    bench.launch(RECIPES["wan_full"], tmp_path / "run", layout).succeed()
    compare.assert_same_training(tmp_path / "run", bench.reference(RECIPES["wan_full"]))


def demand_whole_encoders(rank):
    from transformers.modeling_utils import is_fsdp_enabled

    def check(*args):
        assert not is_fsdp_enabled()

    faults.before(data, "prepare", check)


def test_ram_efficient_loading_does_not_reach_the_encoders(bench, tmp_path):
    """It is accelerate's default. transformers 5.17 then gives zeros to all ranks but one, and awaits a broadcast."""
    layout = Layout(edited(tmp_path, "fsdp2", "fsdp_config", fsdp_cpu_ram_efficient_loading=True))
    bench.launch(RECIPES["wan_lora"], tmp_path / "run", layout, flags="--dry-run", hook=demand_whole_encoders).succeed()


@pytest.mark.parametrize(
    ("name", "layout", "sp"),
    [
        ("wan_full", "zero3", 1),
        *(slow("wan_full", layout, sp) for layout, sp in [("fsdp2", 2), ("fsdp1", 1), ("zero2", 1)]),
        *(slow("wan_lora", layout, sp) for layout, sp in [("fsdp2", 1), ("fsdp1", 2), ("zero2", 2), ("zero3", 1)]),
    ],
)
def test_bf16_keeps_fp32_masters(bench, tmp_path, name, layout, sp):
    flags = "--sample-every 0 --eval-every 0"
    bench.launch(RECIPES[name], tmp_path, LAYOUTS[layout], sp, f"{flags} --precision bf16").succeed()
    plain, exact = (bench.reference(RECIPES[name], f"{flags} --precision {kind}") for kind in ("bf16", "fp32"))
    compare.assert_as_close_as_one_process(tmp_path, plain, exact)


@pytest.mark.parametrize(
    ("layout", "flags", "env", "message"),
    [
        (LAYOUTS["fsdp2"], "", {"UNPATCHED": "1"}, "need GPUs"),
        slow(LAYOUTS["zero3"], "", {"UNPATCHED": "1"}, "need GPUs"),
        (LAYOUTS["ddp"], "--sp-size 4", {}, "--sp-size 4 must divide the number of processes, which is 2"),
        (replace(LAYOUTS["hsdp"], processes=2), "", {}, "2 replicas of 2 shards, but there are 2 processes"),
        (LAYOUTS["zero2"], "", {"ACCELERATE_DEEPSPEED_ZERO_STAGE": "0"}, "use accelerate_configs/ddp.yaml"),
        (LAYOUTS["fsdp1"], "--full", {"FSDP_OFFLOAD_PARAMS": "true"}, "keeps only the last micro-batch's gradients"),
        (LAYOUTS["ddp"], "", {"GLOO_SOCKET_IFNAME": "absent"}, "joins them in GLOO_SOCKET_IFNAME"),
    ],
)
def test_what_cannot_take_effect_is_refused(bench, tmp_path, layout, flags, env, message):
    assert_refused(bench.launch(RECIPES["wan_lora"], tmp_path / "run", layout, flags=flags, env=env), message, tmp_path)


def test_deepspeed_settings_that_move_the_weights_are_refused(bench, tmp_path):
    layout = with_json(tmp_path, {"zero_optimization": {"stage": 3, "zero_hpz_partition_size": 2}})
    launch = bench.launch(RECIPES["wan_lora"], tmp_path / "run", layout)
    assert_refused(launch, "zero_hpz_partition_size is not supported", tmp_path)


def assert_refused(launch, message, tmp_path):
    launch.processes[0].join(60)
    launch.kill()  # as a launcher would
    assert launch.processes[0].exitcode == 1
    assert launch.output.count(message) == 1 and "Traceback" not in launch.output, launch.output
    assert not (tmp_path / "run").exists()
