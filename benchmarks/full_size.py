"""The released architectures with random weights, which cost the same time and memory as the real ones."""

import json
import math
import zlib
from functools import partial
from pathlib import Path
from typing import Any

import diffusers
import torch
from torch import Tensor, nn

from reeltune.common.memory import devices, offload, planner
from reeltune.common.models.spec import Spec
from reeltune.common.models.transformer import Transformer
from reeltune.common.weights.tensor_files import Stored
from reeltune.common.weights.weight_files import Weights

_WAN_14B = {"num_attention_heads": 40, "num_layers": 40, "ffn_dim": 13824}
_WAN_5B = {"num_attention_heads": 24, "num_layers": 30, "ffn_dim": 14336, "in_channels": 48, "out_channels": 48}
WAN = {"wan-1.3b": {"num_attention_heads": 12, "num_layers": 30, "ffn_dim": 8960}, "wan-14b": _WAN_14B}
WAN["wan-5b"] = _WAN_5B
_VAE_5B = {"base_dim": 160, "decoder_base_dim": 256, "z_dim": 48, "is_residual": True, "patch_size": 2}
_VAE_5B |= {"in_channels": 12, "out_channels": 12, "scale_factor_spatial": 16}


def wan_vae(name: str) -> Any:
    config = _VAE_5B | {"latents_mean": [0.0] * 48, "latents_std": [1.0] * 48} if name == "wan-5b" else {}
    return diffusers.AutoencoderKLWan(**config)


def random_weight(name: str, shape: tuple[int, ...], device: torch.device) -> Tensor:
    """bf16 values that depend on the name alone, scaled so that activations stay near 1."""
    generator = torch.Generator(device).manual_seed(zlib.crc32(name.encode()))
    values = torch.randn(shape, generator=generator, device=device, dtype=torch.bfloat16)
    if len(shape) == 1:
        return values.mul_(0.02).add_(name.endswith("weight"))
    return values.mul_(1 / math.sqrt(math.prod(shape[1:])))


def random_weights(model: nn.Module, device: torch.device) -> Weights:
    """Stands in for the files of a model that has no adapters yet."""
    shapes = {name: tuple(parameter.shape) for name, parameter in model.named_parameters()}
    return Weights({n: Stored(s, "BF16", partial(random_weight, n, s, device)) for n, s in shapes.items()}, {})


def meta_model(cls: Any, spec: Spec, device: torch.device) -> Any:
    """One of our transformers in bf16, whose files are `random_weights`."""
    weights = random_weights(cls.meta_model(spec), device)
    return cls.meta_model(spec, files=lambda: weights).configure(device, torch.bfloat16)


def load(
    model: Transformer, shape: tuple[int, ...], device: torch.device, cap_gib: float, host_gib: float | None = None
) -> None:
    """Load under a hard cap, on the memory plan that a run would choose for latents of this shape."""
    devices.cap(device, cap_gib)
    state = 3 * sum(parameter.nbytes for parameter in model.parameters() if parameter.requires_grad)
    host = int(host_gib * devices.GIB) if host_gib else devices.host_limit()
    plan = planner.choose([model.estimate_memory(shape, state)], int(devices.USABLE * devices.limit(device)), host)
    print(plan, flush=True)
    offloader = offload.BlockOffloader(device)
    offloader.load(model)
    offloader.stream(model, *plan.streamed)
    budget = devices.activation_room(device, cap_gib, state + offloader.absent_bytes())
    model.set_activation_budget(budget, plan.mode)
    if plan.all_resident and model.use_cuda_graphs((1, *shape), budget):
        print("The blocks run as CUDA graphs.", flush=True)


def stock(cls: Any, config: dict[str, Any], device: torch.device) -> Any:
    """A frozen diffusers transformer with `random_weight`s, in the dtypes that `from_pretrained` gives in bf16."""
    from accelerate import init_empty_weights

    with init_empty_weights():
        model = cls.from_config(config)
    exact = set(cls._keep_in_fp32_modules or ())
    weights = random_weights(model, device)
    model.load_state_dict({n: w.float() if exact & set(n.split(".")) else w for n, w in weights.items()}, assign=True)
    return model.to(device).requires_grad_(False)


def write_configs(name: str, folder: Path) -> Path:
    """A pipeline folder without weights: enough to read its spec."""
    with torch.device("meta"):
        parts = {"transformer": diffusers.WanTransformer3DModel(**WAN[name]), "vae": wan_vae(name)}
    parts["scheduler"] = diffusers.UniPCMultistepScheduler(
        prediction_type="flow_prediction", use_flow_sigmas=True, flow_shift=3.0
    )
    index: dict[str, Any] = {"_class_name": "WanPipeline"}
    for component, part in parts.items():
        part.save_config(folder / component)
        index[component] = ["diffusers", type(part).__name__]
    index |= {"text_encoder": ["transformers", "UMT5EncoderModel"], "tokenizer": ["transformers", "T5TokenizerFast"]}
    (folder / "model_index.json").write_text(json.dumps(index))
    return folder


def write_hunyuan_configs(folder: Path) -> Path:
    """`write_configs` for HunyuanVideo, whose released sizes are its classes' defaults."""
    with torch.device("meta"):
        parts = {
            "transformer": diffusers.HunyuanVideoTransformer3DModel(),
            "vae": diffusers.AutoencoderKLHunyuanVideo(),
        }
    parts["scheduler"] = diffusers.FlowMatchEulerDiscreteScheduler(shift=7.0)
    for component, part in parts.items():
        part.save_config(folder / component)
    index = {component: ["diffusers", type(part).__name__] for component, part in parts.items()}
    (folder / "model_index.json").write_text(json.dumps({"_class_name": "HunyuanVideoPipeline", **index}))
    return folder
