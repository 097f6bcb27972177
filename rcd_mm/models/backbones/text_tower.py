"""The text tower of SigLIP or SigLIP 2, which places a text beside the vectors of the photos that it describes."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from rcd_mm.models.backbones.partial_weights import PartialWeights
from rcd_mm.models.backbones.transformers_encoder import own_settings, quiet_transformers
from rcd_mm.models.backbones.weights import misfit, model_file
from rcd_mm.osr.kernel import unit_rows
from rcd_runtime.utils.errors import RCDError, cause_of
from rcd_runtime.utils.progress import track

TOKENIZER_FILE = "tokenizer.json"
TOKEN_TABLE = "text_model.embeddings.token_embedding.weight"
_TEXTS_AT_ONCE = 16


def has_text_tower(backbone: Mapping[str, Any]) -> bool:
    """Whether this config is of a backbone whose own vectors can be compared with those of `encode_texts`."""
    return backbone.get("architecture", {}).get("model_type") == "siglip_vision_model"


def encode_texts(name: str, texts: Sequence[str]) -> Tensor:
    """The unit vector of each text, computed on the CPU. The tower reads only the first 63 tokens of one.

    Of the table of tokens, which is most of SigLIP 2's weights, only the rows that the texts need are fetched.

    Args:
        name: The model on the hub, or its folder.
        texts: In lower case, as the tower was trained on them.
    """
    with quiet_transformers() as transformers, torch.random.fork_rng(devices=[]):
        try:
            weights = PartialWeights(name)
            stated = json.loads(model_file(name, ["config.json"]).read_bytes())["text_config"]
            own = own_settings(transformers, transformers.SiglipTextConfig)
            config = transformers.SiglipTextConfig(**{key: stated[key] for key in own & stated.keys()})
            used, tokens = _tokens(name, texts, config.max_position_embeddings).unique(return_inverse=True)
            state = {TOKEN_TABLE: weights.rows(TOKEN_TABLE, used.tolist())} | weights.tensors(text_layers(weights))
            config.vocab_size = len(used)
            tower, report = transformers.SiglipTextModel.from_pretrained(
                None, config=config, state_dict=state, dtype=torch.float32, output_loading_info=True
            )
            if fault := misfit(sorted(report["missing_keys"]), []):
                raise ValueError(fault)
        except Exception as error:
            raise RCDError(f"Could not load the text tower of {name} ({cause_of(error, 80)}).") from error
    batches = track(tokens.split(_TEXTS_AT_ONCE), "Reading texts")
    with torch.no_grad():
        return unit_rows(torch.cat([tower(input_ids=batch).pooler_output for batch in batches]))


def text_layers(weights: PartialWeights) -> list[str]:
    """The tensors that `encode_texts` needs whole."""
    return [key for key in weights.shapes if key.startswith("text_model.") and key != TOKEN_TABLE]


def _tokens(name: str, texts: Sequence[str], length: int) -> Tensor:
    """N x `length`. The tower's vector is that of the last place, so the padding must be as in its training."""
    from tokenizers import Tokenizer  # It comes with transformers.

    tokenizer = Tokenizer.from_file(str(model_file(name, [TOKENIZER_FILE])))
    padding = json.loads(model_file(name, ["tokenizer_config.json"]).read_bytes())["pad_token"]
    tokenizer.enable_truncation(length)
    tokenizer.enable_padding(length=length, pad_id=tokenizer.token_to_id(padding))
    return torch.tensor([tokenizer.encode(text).ids for text in texts])
