"""`data.encoder`: item text as a vector feature, from a sentence-transformers model."""

import hashlib
import logging
import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
lazy import torch

from recframe.data.config import DataConfig
from recframe.data.dataset import Dataset
from recframe.errors import UserError, create_missing_extra_error
from recframe.pipeline.vector_cache import VectorCache
from recframe.runtime.environment import EnvironmentText, conceal_values
from recframe.runtime.terminal import format_count, log_notice

_CHUNK_TEXT_COUNT = 1024  # an interrupted run keeps the chunks that it has finished
_LIBRARY_LOGGERS = ("huggingface_hub", "sentence_transformers", "transformers")


def attach_encoder(dataset: Dataset, config: DataConfig, accelerator: str) -> Dataset:
    """Return `dataset` with `data.encoder` in its item tables. It is loaded at its first use."""
    if not (name := config.encoder):
        return dataset
    # A download sends the name to the hub, and a saved run could put a secret variable in it.
    may_download = config.encoder_download and not isinstance(name, EnvironmentText)
    encoder = TextEncoder(name, may_download, "cpu" if accelerator == "cpu" else None, config.cache)
    if candidates := dataset.candidate_catalog:
        candidates = candidates._replace(catalogue=replace(candidates.catalogue, encoder=encoder))
    return replace(
        dataset,
        catalogue=replace(dataset.catalogue, encoder=encoder),
        candidate_catalog=candidates,
        notes=dataset.notes | {"Encoder": conceal_values(name)},
    )


class TextEncoder:
    """Encodes each distinct text once. A `device` of None selects a GPU if there is one."""

    def __init__(self, name: str, may_download: bool, device: str | None, use_cache: bool) -> None:
        self.name, self.may_download = name, may_download
        self.device, self.use_cache = device, use_cache

    def __call__(self, texts: Sequence[str]) -> NDArray[np.float32]:
        """[texts, dim] Return the vectors. An empty text gets zeros; at least one is not empty."""
        cache = self._cache
        if new_texts := cache.find_missing(list(filter(None, texts))):
            log_notice(f"data.encoder: encoding {format_count(len(new_texts), 'new text')}")
            new_texts.sort(key=len)  # a batch is padded to its longest text
            try:
                for start in range(0, len(new_texts), _CHUNK_TEXT_COUNT):
                    chunk = new_texts[start : start + _CHUNK_TEXT_COUNT]
                    cache.add_vectors(chunk, self._encode_texts(chunk))
            finally:
                cache.save()
        return cache.get_vectors(texts)

    def _encode_texts(self, texts: Sequence[str]) -> NDArray[np.float32]:
        # A multimodal model would open a plain string that is the path or URL of an image.
        inputs = [{"text": text} for text in texts]
        with _silence_libraries():
            vectors = np.asarray(self._model.encode(inputs, show_progress_bar=False), np.float32)
        if not np.isfinite(vectors).all():
            raise UserError(f"data.encoder={conceal_values(self.name)} returned NaN or infinity.")
        return vectors

    @cached_property
    def _cache(self) -> VectorCache:
        return VectorCache(_compute_model_digest(self._model), self.use_cache)

    @cached_property
    def _model(self) -> Any:
        os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
        try:
            from sentence_transformers import SentenceTransformer
        except ImportError:
            raise create_missing_extra_error("data.encoder", "encoder") from None
        try:
            # Building the layers draws random numbers, which must not change the fit's.
            with _silence_libraries(), torch.random.fork_rng(devices=[]):
                return SentenceTransformer(
                    self.name,
                    device=self.device,
                    local_files_only=not self.may_download,
                    trust_remote_code=False,
                    use_kernels=False,  # these are code from the hub
                    model_kwargs={"use_safetensors": True, "attn_implementation": None},
                )
        except Exception as error:  # the libraries raise many types for a missing or invalid model
            name, reason = conceal_values(self.name), str(error).strip().partition("\n")[0]
            advice = (
                "Give the name of a sentence-transformers model on the Hugging Face Hub, or its "
                "directory. It needs safetensors weights, and no code of its own."
                if self.may_download or Path(self.name).is_dir()
                else "A model that a saved run or an environment variable names is not downloaded. "
                "If you trust it, write out its name and add data.encoder_download=true."
            )
            raise UserError(f"Could not load data.encoder={name}: {reason}\n{advice}") from None


def _compute_model_digest(model: Any) -> str:
    """Hash what determines the vectors, since a name or a directory may get another model."""
    prompt = model.prompts.get(model.default_prompt_name)
    vocabulary = sorted(model.tokenizer.get_vocab().items())
    settings = version("sentence-transformers"), model, model.max_seq_length, prompt, vocabulary
    digest = hashlib.sha256(repr(settings).encode())
    for tensor in model.state_dict().values():
        digest.update(tensor.cpu().reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()[:32]


@contextmanager
def _silence_libraries() -> Iterator[None]:
    loggers = list(map(logging.getLogger, _LIBRARY_LOGGERS))
    levels = [logger.level for logger in loggers]
    try:
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
