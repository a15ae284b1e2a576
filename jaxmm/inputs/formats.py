"""Which tokenizer, chat template and processors a model has, and which an adapter brings in their place."""

import logging
import os
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

from tokenizers import Tokenizer

from jaxmm.errors import AdapterError, CheckpointError
from jaxmm.inputs import files
from jaxmm.inputs.builtin_templates import VLM2VEC, template_for_name
from jaxmm.inputs.encoder import Encoder
from jaxmm.inputs.processors import Processors
from jaxmm.inputs.prompt import ImageProcessor
from jaxmm.inputs.template import ChatTemplate

logger = logging.getLogger(__name__)

MakeImageProcessor = Callable[[dict, dict, dict], ImageProcessor]


@dataclass(frozen=True)
class PromptFormat:
    encoder: Encoder
    template: ChatTemplate | None
    processors: Processors | None
    vocab_size: int


class PromptFormats:
    """Reads the model's format, `base`, and those of its adapters. The arguments are `PromptBuilder`'s."""

    def __init__(
        self,
        folder: Path,
        config: dict[str, Any],
        vocab_size: int,
        make_image_processor: MakeImageProcessor | None,
        chat_template: str | os.PathLike | None,
        overrides: dict[str, Any],
        source_name: str,
    ) -> None:
        self._folder, self._config = folder, config
        self._make_image_processor, self._overrides = make_image_processor, overrides
        self._template_is_fixed = chat_template is not None
        self._shipped_template: str | None = None

        processors = self._read_processors(folder)
        self._images = processors.image if processors else None
        self.placeholder = self._images.placeholder if self._images else ""
        if chat_template is None:
            self._shipped_template = self._read_template(folder, "")
            source = self._read_template(folder, source_name)
        else:
            source = files.read_template_argument(chat_template)
        encoder = Encoder(files.load_tokenizer(folder, config.get("model_type", "")), self.placeholder)
        self.base = self._format(encoder, source, processors, vocab_size, check=self._template_is_fixed)
        # Trainers save the same tokenizer beside every adapter; one copy serves them all.
        self._encoders = WeakValueDictionary({files.tokenizer_digest(folder): encoder})
        self._variants: WeakValueDictionary[tuple[Any, ...], PromptFormat] = WeakValueDictionary()
        self._recent_variants: deque[PromptFormat] = deque(maxlen=4)  # These outlive their adapters.
        self._variants_lock = threading.Lock()

    def of_adapter(self, folder: Path, vocab_size: int, source_name: str) -> PromptFormat:
        """Shared by all adapters with the same files. Thread-safe."""
        base = self.base
        source = None if self._template_is_fixed else self._read_template(folder, source_name)
        inherited = base.template.source if base.template else None
        if source in (inherited, self._shipped_template) and source != VLM2VEC:
            source = None  # A trainer's copy of the base's file must not undo a built-in template.
        digest = files.tokenizer_digest(folder)
        settings = (
            (*files.read_image_settings(folder), files.read_video_settings(folder)) if self._images else ()
        )
        if not (source or digest or any(settings)) and vocab_size == base.vocab_size:
            return base
        key = (source, digest, repr(settings), vocab_size)
        with self._variants_lock:
            if variant := self._variants.get(key):
                return variant
            processors = self._read_processors(folder) if any(settings) else base.processors
            encoder = base.encoder
            if digest:
                encoder = self._encoders[digest] = self._encoders.get(digest) or self._read_encoder(folder)
                self._check_added_tokens(encoder.tokenizer, vocab_size)
            variant = self._format(encoder, source or inherited, processors, vocab_size, check=bool(source))
            self._variants[key] = variant
            self._recent_variants.append(variant)
            return variant

    def _format(
        self,
        encoder: Encoder,
        source: str | None,
        processors: Processors | None,
        vocab_size: int,
        *,
        check: bool,
    ) -> PromptFormat:
        images = processors.image if processors else None
        kinds = {"image": images, "video": images and images.video_processor}
        markers = {name: marker(each) for name, each in kinds.items() if each}
        template = ChatTemplate(source, encoder.pretrained, self.placeholder, markers) if source else None
        if check and template:
            template.check_syntax()
        return PromptFormat(encoder, template, processors, vocab_size)

    def _read_template(self, folder: Path, source_name: str) -> str | None:
        own = self._images.chat_template if self._images else None
        own = own or files.read_template(folder, has_processor=self._images is not None)
        if source := template_for_name(source_name, own or self._shipped_template):
            logger.info("%s gets the built-in chat template vlm2vec, because of its name.", source_name)
            return source
        return own

    def _read_encoder(self, adapter: Path) -> Encoder:
        pretrained = files.load_adapter_tokenizer(adapter, self._folder, self._config.get("model_type", ""))
        return Encoder(pretrained, self.placeholder)

    def _check_added_tokens(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        beyond = [
            token
            for token, token_id in tokenizer.get_vocab().items()
            # Some base tokenizers have such ids themselves, which is not the adapter's doing.
            if token_id >= vocab_size and self.base.encoder.tokenizer.token_to_id(token) != token_id
        ]
        if beyond:
            raise AdapterError(
                f"Its tokenizer has {len(beyond)} token(s) beyond the model's vocabulary of {vocab_size}, "
                f"such as {min(beyond)!r}. Save the resized embeddings with the adapter."
            )

    def _read_processors(self, folder: Path) -> Processors | None:
        if self._make_image_processor is None:
            return None
        processor, images = files.read_image_settings(folder)
        base_processor, base_images = files.read_image_settings(self._folder)
        if not (images or base_images):
            raise CheckpointError(f"{folder} has no image settings: preprocessor_config.json is missing.")
        settings = (images or base_images) | (processor or base_processor)
        videos = files.read_video_settings(folder) or files.read_video_settings(self._folder) or settings
        return Processors(self._make_image_processor, self._config, settings, videos, self._overrides)


def marker(processor: Any) -> str:
    """What stands for an image or a video where jaxmm writes that itself."""
    return processor.placeholder.join(processor.frame)
