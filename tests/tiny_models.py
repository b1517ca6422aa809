"""CLIP and SigLIP at toy sizes, with random weights."""

import string

import transformers

SIZES = {"hidden_size": 24, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


VISION = {**SIZES, "image_size": 32, "patch_size": 8}


WORDS = "a photo of red green blue dark grey cat dog fox owl car object".split()  # noqa: SIM905


def tiny_clip(folder):
    tokens = [*string.ascii_lowercase, *(f"{letter}</w>" for letter in string.ascii_lowercase)]
    merges = []
    for word in WORDS:  # from the right, so that each word ends as one token
        for start in range(len(word) - 2, -1, -1):
            merges.append((word[start], f"{word[start + 1 :]}</w>"))
    merges = list(dict.fromkeys(merges))
    vocabulary = {
        token: row for row, token in enumerate([*tokens, *map("".join, merges), "<|startoftext|>", "<|endoftext|>"])
    }
    transformers.CLIPTokenizer(vocab=vocabulary, merges=merges).save_pretrained(folder)
    text = {**SIZES, "vocab_size": len(vocabulary), "max_position_embeddings": 16, "bos_token_id": 0, "eos_token_id": 2}
    transformers.CLIPImageProcessor(size=32, crop_size=32).save_pretrained(folder)
    # An end id of 2 is what OpenAI's own configurations have. It makes the tower pool at the highest id.
    return transformers.CLIPModel(transformers.CLIPConfig(text_config=text, vision_config=VISION, projection_dim=20))


def tiny_siglip(folder):
    import sentencepiece

    options = {
        "model_type": "word",
        "vocab_size": 17,
        "pad_id": 0,
        "eos_id": 1,
        "unk_id": 2,
        "bos_id": -1,
        "minloglevel": 2,
    }
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS)]), model_prefix=str(folder / "made"), **options
    )
    transformers.SiglipTokenizer(
        str(folder / "made.model"), model_max_length=12, model_input_names=["input_ids"]
    ).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    text = {**SIZES, "vocab_size": 32, "max_position_embeddings": 12, "bos_token_id": None, "eos_token_id": 1}
    return transformers.SiglipModel(transformers.SiglipConfig(text_config=text, vision_config=VISION))


def tiny_siglip2(folder):
    """A word's token holds the space before it, and the first word has none."""
    from tokenizers import Tokenizer, models, pre_tokenizers, processors

    model = tiny_siglip(folder)
    for file in [*folder.glob("*token*"), *folder.glob("*.model")]:
        file.unlink()
    tokens = ["<pad>", "<eos>", *WORDS, *(f"▁{word}" for word in WORDS)]
    tokenizer = Tokenizer(models.WordLevel({token: row for row, token in enumerate(tokens)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="never")
    tokenizer.post_processor = processors.TemplateProcessing(single="$A <eos>", special_tokens=[("<eos>", 1)])
    special = {"pad_token": "<pad>", "eos_token": "<eos>"}
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **special).save_pretrained(folder)
    transformers.SiglipImageProcessor(size={"height": 32, "width": 32}, resample=2).save_pretrained(folder)
    return model
