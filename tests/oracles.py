"""Independent references, and how results are compared with them."""

import torch
import torch.nn.functional as F


def error(found, expected):
    """Relative L2 distance. Dictionaries are compared as one long vector, and must have the same keys."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        found, expected = (torch.cat([d[k].flatten().double().cpu() for k in expected]) for d in (found, expected))
    assert found.shape == expected.shape
    found, expected = found.detach().double().cpu(), expected.detach().double().cpu()
    return ((found - expected).norm() / expected.norm()).item()


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.requires_grad}


def stir(model, seed=0):
    """Give every LoRA up matrix values, as after training: at zero, half of the gradients vanish."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_B" in name:
                parameter.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    return model


def stock_wan(folder, ours, rank=None, alpha=None, dtype=torch.float32):
    """diffusers' transformer, with peft's adapter if a rank is given, holding the trained weights of `ours`."""
    from diffusers import WanTransformer3DModel
    from peft import LoraConfig

    stock = WanTransformer3DModel.from_pretrained(folder, subfolder=ours.component, dtype=dtype)
    if rank:
        stock.add_adapter(LoraConfig(r=rank, lora_alpha=alpha, target_modules=list(ours.lora_targets)))
    trained = {name: parameter for name, parameter in ours.named_parameters() if parameter.requires_grad}
    assert trained.keys() == gradients(stock).keys()
    for name, parameter in trained.items():
        stock.get_parameter(name).data = parameter.detach().clone()
    return stock.to(ours.proj_out.weight.device)


def stock_wan_velocity(stock, latents, sigma, conditioning):
    """Call diffusers' transformer as its pipelines do."""
    timestep = 1000 * sigma
    if "first_frame" in conditioning:
        latents = torch.cat([conditioning["first_frame"], latents[:, :, 1:]], 2)
        timestep = timestep[:, None] * (torch.arange(latents.shape[2], device=sigma.device) > 0)
    if timestep.ndim == 2:
        timestep = timestep.repeat_interleave(latents.shape[3] * latents.shape[4] // 4, 1)
    if "condition" in conditioning:
        latents = torch.cat([latents, conditioning["condition"]], 1)
    dtype = stock.patch_embedding.weight.dtype
    text = F.pad(conditioning["text"], (0, 0, 0, 512 - conditioning["text"].shape[1]))
    image = conditioning["image_embeds"].to(dtype) if "image_embeds" in conditioning else None
    return stock(latents.to(dtype), timestep, text.to(dtype), image).sample.float()
