"""The VAE on parts of a clip equals the VAE on all of it."""

import pytest
import torch

from reeltune.common.causal.shots import halo_window
from reeltune.common.models import wan
from reeltune.common.models.wan.encoder import Vae
from reeltune.common.models.wan.vae_stream import StreamDecoder, encoder_halo
from reeltune.kernels.norm_silu import norm_silu, norm_silu_reference
from tests import tiny
from tests.causal.helpers import distance, noise

CPU = torch.device("cpu")


@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_streamed_decoding_equals_the_whole_clip(wan_folders, variant):
    spec, latents = wan.read_spec(str(wan_folders(variant))), noise(2, tiny.CHANNELS, 6, 2, 3)
    whole = torch.stack([Vae(spec, CPU).decode(one) for one in latents])
    decoder = StreamDecoder(Vae(spec, CPU))
    streamed = torch.cat([decoder(block) for block in latents.split([1, 3, 2], 2)], 1)
    difference = (streamed.int() - whole).abs()
    assert streamed.shape == whole.shape and whole.float().std() > 5
    assert difference.max() <= 1 and difference.float().mean() < 1e-3  # a pixel may round the other way
    afresh = StreamDecoder(Vae(spec, CPU))(latents[:, :, 4:])
    assert (afresh[:, -4:].int() - whole[:, -4:]).abs().float().mean() > 1


@pytest.mark.parametrize("variant", ["t2v", pytest.param("ti2v", marks=pytest.mark.exhaustive)])
def test_encoding_with_a_halo_equals_the_whole_clip(wan_folders, variant):
    spec = wan.read_spec(str(wan_folders(variant)))
    vae, reach = Vae(spec, CPU), encoder_halo(spec)
    vae.model.double()

    def encode(pixels):
        return vae.encode_pixels(pixels[None])[0]

    frames = reach + 5
    pixels = noise(3, 4 * frames - 3, spec.spatial_scale, spec.spatial_scale).double()
    whole = encode(pixels)

    def error(first, stop, reach):
        window = halo_window(first, stop, reach, 4)
        return (encode(pixels[:, window.start : window.stop])[:, first - stop :] - whole[:, first:stop]).abs().max()

    assert halo_window(frames - 2, frames, reach, 4).start > 0
    assert max(error(0, 2, reach), error(3, 5, reach), error(frames - 2, frames, reach)) < 1e-14  # float64's rounding
    # Far frames weigh too little for that to show a halo that is too short. A NaN shows exactly how far they reach.
    pixels[:, 5] = torch.nan  # the first video frame of latent frame 2
    last_nan = encode(pixels).isnan().any(0).flatten(1).any(1).nonzero().max()
    assert reach - 1 <= last_nan - 2 <= reach


def test_the_released_vaes_look_28_latent_frames_back(tmp_path):
    from benchmarks import full_size

    assert encoder_halo(wan.read_spec(str(full_size.write_configs("wan-5b", tmp_path)))) == 28


@pytest.mark.gpu
@pytest.mark.parametrize("width", [4, 96, 384, 1024])
@pytest.mark.parametrize("biased", [False, True])
def test_the_fused_norm_equals_its_reference(width, biased):
    x, (bias, weight) = noise(2, 3, 5, 7, width).cuda().bfloat16(), noise(2, width).cuda().bfloat16()
    x[0, 0, 0] = 0
    out = x.new_full((2, 5, 5, 7, width), 9.0)
    norm_silu(x, bias if biased else None, weight, out[:, 2:])
    assert (out[:, :2] == 9).all()
    torch.testing.assert_close(out[:, 2:], norm_silu_reference(x, bias if biased else None, weight))


@pytest.mark.gpu
@pytest.mark.parametrize("variant", ["t2v", "ti2v"])
def test_streamed_decoding_in_bf16_is_as_exact_as_diffusers(wan_folders, variant):
    spec, latents = wan.read_spec(str(wan_folders(variant))), noise(1, tiny.CHANNELS, 4, 4, 6).cuda()
    exact, vae = Vae(spec, CPU).decode(latents[0]), Vae(spec, latents.device)
    plain = vae.model.bfloat16().decode((latents * vae.std + vae.mean).bfloat16()).sample[0].float()
    plain = ((plain + 1) * 127.5).round().permute(1, 2, 3, 0)
    ours = StreamDecoder(Vae(spec, latents.device), torch.bfloat16)(latents)[0]
    assert distance(ours, exact) <= 2 * distance(plain, exact)
