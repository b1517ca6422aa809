"""Backbones from transformers: CLIP and SigLIP, which have a text side, and DINOv2."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor, nn

from czsl_bench.errors import UserError
from czsl_bench.features.backbones.base import Backbone, patch_grid, quarters, weights_digest
from czsl_bench.features.backbones.hub import cached_file, saved_folder
from czsl_bench.features.backbones.text_tower import HfTextEncoder, Tokenizer
from czsl_bench.features.crops import Framing
from czsl_bench.features.inputs import BLOCK, STAGES
from czsl_bench.files import digest

WITH_TEXT = ("clip", "siglip")
_FAMILIES = (*WITH_TEXT, "dinov2")
_WORD_START = "\u2581"  # SentencePiece's mark, which even an empty vocabulary may have
# The settings that affect the output without showing in the weights' shapes. The rest of a configuration changes with
# the version of transformers, and an id must not.
_CONFIG_KEYS = ("hidden_act", "layer_norm_eps", "num_attention_heads", "image_size", "patch_size", "use_swiglu_ffn")
_TOKENS_TRIED = 1000


def library(wanted_by: str) -> Any:
    """Imports and returns transformers. Raises UserError, naming `wanted_by`, if it is not installed."""
    try:
        import transformers
    except ImportError:
        raise UserError(
            f"{wanted_by} needs transformers. In the czsl-bench checkout, run: pip install '.[hf]'"
        ) from None
    return transformers


@contextmanager
def _quiet(transformers: Any) -> Iterator[None]:
    """Hides transformers' reports and progress bars for a while. The process may be a user's own."""
    logging = transformers.logging
    verbosity, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if had_bars:
            logging.enable_progress_bar()


def _load(loader: str, name: str, **options: Any) -> Any:
    """Loads from a folder or from the cache. It asks the Hub only if the cache lacks a file."""
    from_pretrained = getattr(library(f"hf:{name}"), loader).from_pretrained

    def load(source: str | Path) -> Any:
        with _quiet(library(f"hf:{name}")):
            loaded = from_pretrained(source, trust_remote_code=False, **options)
        # Without its files, transformers makes a tokenizer that knows no word.
        if loader == "AutoTokenizer" and set(loaded.get_vocab()) <= {*loaded.all_special_tokens, _WORD_START}:
            raise FileNotFoundError("the tokenizer's vocabulary is missing")
        return loaded

    folder = saved_folder("hf", name)
    if not folder and (config := cached_file(name, "config.json")):
        with suppress(Exception):
            return load(config.parent)
    try:
        return load(folder or name)
    except Exception as error:  # a failed download and a damaged file raise many types
        if folder and b'"pretrained_cfg"' in (folder / "config.json").read_bytes():
            fix = f"timm saved this model, so give timm:{name}."
        elif folder:
            fix = "Save the model, its image processor and its tokenizer into that folder with save_pretrained."
        else:
            fix = (
                f"Check the name. Without a network, run `hf download {name}` elsewhere and copy the Hugging Face "
                "cache here, or give a folder."
            )
        raise UserError(f"Cannot load hf:{name} ({str(error).strip().splitlines()[0]}). {fix}") from None


def load_config(name: str) -> Any:
    """Returns a model's configuration. Raises UserError if its family is not supported."""
    config = _load("AutoConfig", name)
    if (family := config.model_type) not in _FAMILIES:
        raise UserError(f"hf:{name} is a '{family}' model. Choose one of these families: {', '.join(_FAMILIES)}.")
    return config


def load_model(name: str) -> Any:
    """Returns a frozen float32 model. Raises UserError if any of its weights are missing."""
    model, report = _load("AutoModel", name, config=load_config(name), dtype=torch.float32, output_loading_info=True)
    if report["missing_keys"]:  # transformers would leave them random
        raise UserError(f"hf:{name} lacks weights, such as {min(report['missing_keys'])}. Choose a complete model.")
    return model.requires_grad_(False).eval()


class HfBackbone(Backbone):
    """CLIP, SigLIP or DINOv2. Pooled features are in the image-text space, if any. Maps are the last patch tokens."""

    def __init__(self, model: Any, mean: Sequence[float], std: Sequence[float], name: str = "") -> None:
        family = model.config.model_type
        super().__init__(model.vision_model if family in WITH_TEXT else model, mean, std)
        self.has_text = self.is_vision_language = family in WITH_TEXT
        self.projection = model.visual_projection if family == "clip" else nn.Identity()
        self.class_tokens = 0 if family == "siglip" else 1
        self.depth = model.config.vision_config.num_hidden_layers if self.has_text else 0
        self.native_size = model.config.vision_config.image_size if self.has_text else None
        self.text_weights = weights_digest(model.text_model) if self.has_text else ""
        self._name = name
        self._model_digest = _model_digest(model)

    def extract(self, images: Tensor, stages: bool = False) -> dict[str, Tensor]:
        resized = self.native_size not in (None, images.shape[-1])  # DINOv2 always interpolates its positions
        options = {"interpolate_pos_encoding": True} if resized else {}
        output = self.network(images, output_hidden_states=stages, **options)
        tokens = output.last_hidden_state
        features = {"pooled": self.projection(output.pooler_output), "tokens": tokens, "maps": self._grid(tokens)}
        if stages:
            last_norm = self.network.get_submodule("post_layernorm" if self.has_text else "layernorm")
            for name, blocks in zip(STAGES, quarters(len(output.hidden_states) - 1), strict=True):
                features[name] = self._grid(last_norm(output.hidden_states[blocks]))
            features |= {f"{BLOCK}{index}": states for index, states in enumerate(output.hidden_states)}
        return features

    def blocks(self) -> Iterable[nn.Module]:
        return self.network.get_submodule("encoder.layers" if self.has_text else "encoder.layer").children()

    def _grid(self, tokens: Tensor) -> Tensor:
        return patch_grid(tokens[:, self.class_tokens :])

    def digest(self) -> str:
        return weights_digest(self, self.text_weights)

    def config_digest(self) -> str:
        return digest(self._model_digest, _tokenizer_digest(self._name) if self.has_text else None)


def _model_digest(model: Any) -> str:
    """Hashes the configuration, and the weights outside the two towers: the projections and the logit scale."""
    config = model.config
    has_text = config.model_type in WITH_TEXT
    sides = [config.vision_config, config.text_config] if has_text else [config]
    values = [{key: getattr(side, key, None) for key in _CONFIG_KEYS} for side in sides]
    outside = {
        name: digest(weight.detach().contiguous().numpy().tobytes())
        for name, weight in model.named_parameters()
        if has_text and not name.startswith(("vision_model.", "text_model."))
    }
    return digest(config.model_type, values, outside)


def _tokenizer_digest(name: str) -> str | None:
    """Hashes the vocabulary, and the tokens of a sample of words. Returns None if the model has no tokenizer."""
    try:
        tokenizer = _load("AutoTokenizer", name)
    except UserError:
        return None
    vocabulary = sorted(tokenizer.get_vocab().items())
    sample = [token for token, _ in vocabulary[:: max(len(vocabulary) // _TOKENS_TRIED, 1)]]
    texts = ["A photo of a well-worn, Faux.Fur café_chair 42", *(token.removesuffix("</w>") for token in sample)]
    tokenized = {}
    with _quiet(library(f"hf:{name}")), warnings.catch_warnings(action="ignore"):
        for text in texts:
            with suppress(Exception):  # a tokenizer without a token for unknown text raises a bare Exception
                tokenized[text] = tokenizer(text)["input_ids"]
    return digest(vocabulary, tokenized, tokenizer.pad_token_id)


def load_hf(name: str, model: Any = None) -> Backbone:
    """Returns the image backbone of a transformers model, which is loaded unless `model` is given."""
    model = model or load_model(name)
    processor = _load("AutoImageProcessor", name)
    return HfBackbone(model, processor.image_mean, processor.image_std, name)


def hf_framing(name: str, size: int) -> Framing:
    """Returns the framing of the model's own image processor, scaled to `size`."""
    processor = _load("AutoImageProcessor", name)
    resized = dict(processor.size)
    crop = dict(processor.crop_size) if processor.do_center_crop else None
    short = resized.get("shortest_edge")
    final = crop or resized
    square = final.get("height") and final["height"] == final["width"] and resized.get("height") == resized.get("width")
    if not square or processor.resample not in (Image.Resampling.BILINEAR, Image.Resampling.BICUBIC):
        raise UserError(
            f"The processor of hf:{name} resizes in a way that is not supported. Set protocol.resize to 'imagenet'."
        )
    side = round(size * (short or resized["height"]) / final["height"])
    return Framing(size, max(side, size), Image.Resampling(processor.resample), squash=not short, as_transformers=True)


def load_tokenizer(name: str) -> Tokenizer:
    """Returns the model's tokenizer. Raises UserError unless a prompt's tokens are those of its words in turn."""
    tokenizer = _load("AutoTokenizer", name)

    def ids(text: str) -> list[int]:
        return list(tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"])

    start = [tokenizer.bos_token_id] if load_config(name).model_type == "clip" else []
    end = tokenizer.eos_token_id
    whole = tokenizer("a photo of red car")["input_ids"]
    for space in ("", " "):  # SigLIP 2's tokens hold the space before a word
        if whole == [*start, *ids("a photo of"), *ids(f"{space}red"), *ids(f"{space}car"), end]:
            return Tokenizer(ids, start, end, tokenizer.pad_token_id, space)
    raise UserError(f"The tokenizer of hf:{name} does not split prompts at words. Choose CLIP or SigLIP.")


def load_hf_text(name: str, model: Any, device: torch.device, checkpointing: bool) -> HfTextEncoder:
    """Returns the text encoder of a loaded CLIP or SigLIP model."""
    return HfTextEncoder(model, load_tokenizer(name), device, checkpointing)
