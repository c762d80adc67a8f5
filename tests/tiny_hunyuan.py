"""A tiny random HunyuanVideo of the real classes, stored as an ordinary diffusers pipeline."""

from pathlib import Path

import torch

from tests.tiny import CHANNELS, TEXT_WIDTH, WORDS

POOLED_WIDTH = 8


def tokenizer(before):
    """Whole words, after `before` start tokens. The last word of the pipeline's template ends a text."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    words = ["<pad>", "<s>", "<unk>", "<|eot_id|>", *WORDS.split(), *"0123456789"]
    core = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    single = "<s> " * before + "$A" if before else "<s> $A <|eot_id|>"
    core.post_processor = processors.TemplateProcessing(single=single, special_tokens=[("<s>", 1), ("<|eot_id|>", 3)])
    return PreTrainedTokenizerFast(tokenizer_object=core, pad_token="<pad>", eos_token="<|eot_id|>", unk_token="<unk>")


def llama_tokenizer():
    """Like the real one, it spends exactly the cropped number of tokens on the template."""
    from diffusers.pipelines.hunyuan_video.pipeline_hunyuan_video import DEFAULT_PROMPT_TEMPLATE

    spent = len(tokenizer(1)(DEFAULT_PROMPT_TEMPLATE["template"].split("{}")[0]).input_ids) - 1
    return tokenizer(DEFAULT_PROMPT_TEMPLATE["crop_start"] - spent)


def transformer(**config):
    from diffusers import HunyuanVideoTransformer3DModel

    sizes = {"num_attention_heads": 2, "attention_head_dim": 16, "rope_axes_dim": (4, 6, 6), "mlp_ratio": 1.5}
    depths = {"num_layers": 1, "num_single_layers": 2, "num_refiner_layers": 1}
    model = HunyuanVideoTransformer3DModel(
        in_channels=CHANNELS,
        out_channels=CHANNELS,
        text_embed_dim=TEXT_WIDTH,
        pooled_projection_dim=POOLED_WIDTH,
        **sizes | depths | config,
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "norm" in name and parameter.ndim == 1:  # ones and zeros would hide a norm whose weights are ignored
                parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def hunyuan_folder(path: Path, seed=0, **config) -> Path:
    """`config` changes the transformer's."""
    from diffusers import AutoencoderKLHunyuanVideo, FlowMatchEulerDiscreteScheduler, HunyuanVideoPipeline
    from transformers import CLIPTextConfig, CLIPTextModel, LlamaConfig, LlamaModel

    text = {"vocab_size": 32, "intermediate_size": 16, "num_attention_heads": 2}
    text |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 3}
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        HunyuanVideoPipeline(
            tokenizer=llama_tokenizer(),
            tokenizer_2=tokenizer(0),
            text_encoder=LlamaModel(
                LlamaConfig(hidden_size=TEXT_WIDTH, num_hidden_layers=3, initializer_range=0.3, **text)
            ),
            text_encoder_2=CLIPTextModel(CLIPTextConfig(hidden_size=POOLED_WIDTH, num_hidden_layers=1, **text)),
            vae=AutoencoderKLHunyuanVideo(
                latent_channels=CHANNELS, block_out_channels=(4, 4, 4, 4), layers_per_block=1, norm_num_groups=2
            ),
            scheduler=FlowMatchEulerDiscreteScheduler(shift=7.0),
            transformer=transformer(**config),
        ).save_pretrained(path)
    return path
