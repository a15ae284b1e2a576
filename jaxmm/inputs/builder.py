"""A request becomes a prompt: token ids and image spans."""

import copy
import logging
import os
import reprlib
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from tokenizers import Tokenizer

from jaxmm.errors import AdapterError, CheckpointError, InputError, JaxmmError
from jaxmm.inputs import files
from jaxmm.inputs.builtin_templates import template_for_name
from jaxmm.inputs.encoder import Encoder, Mask
from jaxmm.inputs.media.images import load_image
from jaxmm.inputs.messages import Message, all_text, parse_messages, user_turn
from jaxmm.inputs.prompt import ImageProcessor, ImageSpan, ProcessedImage, Prompt
from jaxmm.inputs.template import ChatTemplate
from jaxmm.request import Request

logger = logging.getLogger(__name__)


class PromptBuilder:
    """The tokenizer, chat template and image processor of a model or of one of its adapters.

    Args:
        folder: Holds the model's tokenizer and processor files.
        config: The model's config.json.
        vocab_size: How many token ids the model can embed.
        make_image_processor: Takes the config, the files' settings and the overrides. None for a text model.
        chat_template: A built-in's name, Jinja text or a file. It wins over the model's and adapters' own.
        mm_processor_kwargs: Image settings that win over the model's and the adapters' own.
        source_name: The model's id or path as typed, which may call for a built-in template.
    """

    def __init__(
        self,
        folder: Path,
        *,
        config: dict[str, Any],
        vocab_size: int,
        make_image_processor: Callable[[dict, dict, dict], ImageProcessor] | None,
        chat_template: str | os.PathLike | None = None,
        mm_processor_kwargs: dict[str, Any] | None = None,
        source_name: str = "",
    ) -> None:
        if not isinstance(mm_processor_kwargs, Mapping | None):
            raise InputError(f"mm_processor_kwargs must be a dict, not {mm_processor_kwargs!r}.")
        if mm_processor_kwargs and make_image_processor is None:
            raise InputError("mm_processor_kwargs was given, but this model takes no images.")
        self._folder = folder
        self._config = config
        self._vocab_size = vocab_size
        self._make_image_processor = make_image_processor
        self._overrides = dict(mm_processor_kwargs or {})
        self._template_is_fixed = chat_template is not None
        self._shipped_template: str | None = None
        self._warned_spellings: set[str] = set()

        self._image_processor = self._read_image_processor(folder)
        self._placeholder = self._image_processor.placeholder if self._image_processor else ""
        self._marker = self._placeholder.join(self._image_processor.frame) if self._image_processor else ""
        if chat_template is None:
            source = self._read_template(folder, source_name)
            self._shipped_template = self._read_template(folder, "")
        else:
            source = files.read_template_argument(chat_template)
        self._encoder = Encoder(files.load_tokenizer(folder, config.get("model_type", "")), self._placeholder)
        # Trainers save the same tokenizer beside every adapter; one copy serves them all.
        self._encoders = WeakValueDictionary({files.tokenizer_digest(folder): self._encoder})
        self._variants: WeakValueDictionary[tuple[Any, ...], PromptBuilder] = WeakValueDictionary()
        self._recent_variants: deque[PromptBuilder] = deque(maxlen=4)  # These outlive their adapters.
        self._variants_lock = threading.Lock()
        self._set_template(source, check=self._template_is_fixed)

    @property
    def tokenizer(self) -> Tokenizer:
        return self._encoder.tokenizer

    @property
    def eos_token_id(self) -> int | None:
        return self._encoder.pretrained.eos_token_id

    @property
    def max_image_features(self) -> int | None:
        """None if only the context's length limits an image."""
        return self._image_processor.max_features if self._image_processor else None

    def for_adapter(
        self, folder: Path, *, vocab_size: int | None = None, source_name: str = ""
    ) -> "PromptBuilder":
        """The builder for an adapter's requests, shared by all adapters with the same files. Thread-safe.

        `vocab_size` is the adapter's own number of embedding rows, and `source_name` its id or path as typed.
        """
        try:
            return self._with_files_of(folder, vocab_size or self._vocab_size, source_name)
        except (JaxmmError, OSError) as error:
            raise AdapterError(f"The adapter in {folder} cannot be used. {error}") from error

    def build(self, request: Request) -> Prompt:
        """Check the request, decode its images and tokenize it. Thread-safe. Raises InputError."""
        prompt, sources = request.prompt, _as_list(request.images)
        if not isinstance(request.raw, bool):
            raise InputError(f"raw must be True or False, not {reprlib.repr(request.raw)}.")
        if request.messages is not None:
            if prompt is not None:
                raise InputError("Give either a prompt or messages, not both.")
            if request.raw:
                raise InputError("raw=True takes a prompt; messages always go through the chat template.")
            return self._from_messages(*parse_messages(request.messages, sources))
        if prompt is None and not sources:
            raise InputError("The request has no prompt, messages or images.")
        if not isinstance(prompt, str | None):
            return self._from_token_ids(_as_token_ids(prompt), sources)
        if request.raw or self._template is None:
            return self._from_raw_text(prompt or "", sources)
        return self._from_messages([user_turn(prompt, len(sources))], sources)

    def _from_messages(self, messages: list[Message], sources: list[Any]) -> Prompt:
        if self._template is None:
            raise InputError("This model has no chat template: give a text prompt, or set chat_template.")
        self._check_takes_images(sources)
        mask = self._encoder.new_mask(self._template.source + all_text(messages))
        text = self._template.render([_masked(message, mask) for message in messages])
        self._warn_of_spellings(mask)
        if (count := self._count_placeholders(text)) != len(sources):
            raise InputError(
                f"The chat template wrote {count} {self._placeholder} placeholder(s) "
                f"for {len(sources)} image(s)."
            )
        # As in transformers: a tokenizer leaves BOS to the template, and a processor adds a missing one.
        bos = self._encoder.pretrained.bos_token
        add_special_tokens = self._image_processor is not None and not (bos and text.startswith(bos))
        return self._from_marked_text(text, sources, add_special_tokens=add_special_tokens, mask=mask)

    def _from_raw_text(self, text: str, sources: list[Any]) -> Prompt:
        self._check_takes_images(sources)
        count = self._count_placeholders(text)
        if count == 0:
            text = self._marker * len(sources) + text
        elif count != len(sources):
            raise InputError(
                f"The prompt has {count} {self._placeholder} placeholder(s) for {len(sources)} image(s)."
            )
        return self._from_marked_text(text, sources, add_special_tokens=True, mask=None)

    def _from_marked_text(
        self, text: str, sources: list[Any], *, add_special_tokens: bool, mask: Mask | None
    ) -> Prompt:
        """`text` has one placeholder for each image."""
        images = self._process(sources)
        if images:
            first, *rest = text.split(self._placeholder)
            text = first + "".join(image.text + after for image, after in zip(images, rest, strict=True))
        token_ids = self._encoder.encode(text, add_special_tokens=add_special_tokens, mask=mask)
        return self._to_prompt(token_ids, images)

    def _from_token_ids(self, token_ids: list[int], sources: list[Any]) -> Prompt:
        """Each image has one placeholder token or its whole expansion; with neither, images go in front."""
        self._check_takes_images(sources)
        images = self._process(sources)
        if not images:
            return self._to_prompt(token_ids, images)
        placeholder_id = self._token_id(self._placeholder)
        expansions = [self._encoder.encode(image.text, add_special_tokens=False) for image in images]
        is_expanded = token_ids.count(self._feature_token_id()) == sum(image.num_features for image in images)
        if is_expanded and _contains(token_ids, expansions[0]):
            return self._to_prompt(token_ids, images)
        if placeholder_id not in token_ids:
            # They follow a BOS that the tokenizer adds by itself, as they do in raw text.
            start = int(token_ids[:1] == self.tokenizer.encode("").ids[:1] != [])
            markers = self._encoder.encode(self._marker * len(images), add_special_tokens=False)
            token_ids = token_ids[:start] + markers + token_ids[start:]
        if token_ids.count(placeholder_id) == len(images):
            remaining = iter(expansions)
            pieces = [next(remaining) if token == placeholder_id else [token] for token in token_ids]
            token_ids = [token for piece in pieces for token in piece]
        return self._to_prompt(token_ids, images)

    def _to_prompt(self, token_ids: list[int], images: list[ProcessedImage]) -> Prompt:
        if not token_ids:
            raise InputError("The prompt is empty: it has no tokens.")
        for token_id in (min(token_ids), max(token_ids)):
            if not 0 <= token_id < self._vocab_size:
                raise InputError(
                    f"Token id {token_id} is outside the model's vocabulary (0 to {self._vocab_size - 1})."
                )
        if self._image_processor is None:
            return Prompt(token_ids, [])
        feature_token_id = self._feature_token_id()
        indices = np.flatnonzero(np.asarray(token_ids) == feature_token_id)
        counts = [image.num_features for image in images]
        if len(indices) != sum(counts):
            raise InputError(
                f"The prompt has {len(indices)} image token(s) (id {feature_token_id}), "
                f"but its {len(images)} image(s) need {sum(counts)}."
            )
        spans = list(map(ImageSpan, images, np.split(indices, np.cumsum(counts[:-1]))))
        return Prompt(token_ids, spans, self._image_processor.positions(token_ids, spans))

    def _feature_token_id(self) -> int:
        assert self._image_processor
        token = self._image_processor.feature_token
        return self._token_id(token) if isinstance(token, str) else token

    def _token_id(self, token: str) -> int:
        if (token_id := self.tokenizer.token_to_id(token)) is None:
            raise InputError(f"The tokenizer has no {token} token to mark an image with.")
        return token_id

    def _check_takes_images(self, sources: list[Any]) -> None:
        if sources and self._image_processor is None:
            raise InputError(f"This model takes no images, but the request has {len(sources)}.")

    def _process(self, sources: list[Any]) -> list[ProcessedImage]:
        """Stops as soon as the images cannot fit, since their pixels could fill the memory."""
        if self._image_processor is None:
            return []
        positions = (self._config.get("text_config") or self._config).get("max_position_embeddings")
        images: list[ProcessedImage] = []
        for source in sources:
            images.append(self._image_processor(load_image(source)))
            if positions and (needed := sum(image.num_features for image in images)) > positions:
                raise InputError(
                    f"The prompt is too long: its first {len(images)} image(s) take {needed} tokens, "
                    f"and max_model_len is at most {positions}."
                )
        return images

    def _count_placeholders(self, text: str) -> int:
        return text.count(self._placeholder) if self._placeholder else 0

    def _warn_of_spellings(self, mask: Mask) -> None:
        """Once for each spelling, since a whole dataset may share it."""
        if new := mask.spellings - self._warned_spellings:
            self._warned_spellings |= new
            logger.warning(
                "A user turn spells the special token %s, which stays plain text. "
                "To write special tokens yourself, give the whole prompt with raw=True.",
                ", ".join(sorted(new)),
            )

    def _read_template(self, folder: Path, source_name: str) -> str | None:
        if source := template_for_name(source_name):
            logger.info("%s gets the built-in chat template vlm2vec, because of its name.", source_name)
            return source
        if self._image_processor and self._image_processor.chat_template:
            return self._image_processor.chat_template
        return files.read_template(folder, has_processor=self._image_processor is not None)

    def _with_files_of(self, folder: Path, vocab_size: int, source_name: str) -> "PromptBuilder":
        source = None if self._template_is_fixed else self._read_template(folder, source_name)
        inherited = self._template.source if self._template else None
        if source in (inherited, self._shipped_template) and not template_for_name(source_name):
            source = None  # A trainer's copy of the base's file must not undo a built-in template.
        digest = files.tokenizer_digest(folder)
        image_settings = files.read_image_settings(folder) if self._image_processor else ()
        if not (source or digest or any(image_settings)) and vocab_size == self._vocab_size:
            return self
        key = (source, digest, repr(image_settings), vocab_size)
        with self._variants_lock:
            if builder := self._variants.get(key):
                return builder
            builder = copy.copy(self)
            builder._vocab_size = vocab_size
            if any(image_settings):
                builder._image_processor = self._read_image_processor(folder)
            if digest:
                builder._encoder = self._encoders.get(digest) or self._read_adapter_encoder(folder)
                self._encoders[digest] = builder._encoder
                self._check_added_tokens(builder.tokenizer, vocab_size)
            builder._set_template(source or inherited, check=bool(source))
            self._variants[key] = builder
            self._recent_variants.append(builder)
            return builder

    def _read_adapter_encoder(self, folder: Path) -> Encoder:
        pretrained = files.load_adapter_tokenizer(folder, self._folder, self._config.get("model_type", ""))
        return Encoder(pretrained, self._placeholder)

    def _check_added_tokens(self, tokenizer: Tokenizer, vocab_size: int) -> None:
        beyond = [
            token
            for token, token_id in tokenizer.get_vocab().items()
            # Some base tokenizers have such ids themselves, which is not the adapter's doing.
            if token_id >= vocab_size and self.tokenizer.token_to_id(token) != token_id
        ]
        if beyond:
            raise AdapterError(
                f"Its tokenizer has {len(beyond)} token(s) beyond the model's vocabulary of {vocab_size}, "
                f"such as {min(beyond)!r}. Save the resized embeddings with the adapter."
            )

    def _read_image_processor(self, folder: Path) -> ImageProcessor | None:
        if self._make_image_processor is None:
            return None
        processor, images = files.read_image_settings(folder)
        base_processor, base_images = files.read_image_settings(self._folder)
        if not (images or base_images):
            raise CheckpointError(f"{folder} has no image settings: preprocessor_config.json is missing.")
        settings = (images or base_images) | (processor or base_processor)
        return self._make_image_processor(self._config, settings, self._overrides)

    def _set_template(self, source: str | None, *, check: bool) -> None:
        pretrained = self._encoder.pretrained
        self._template = ChatTemplate(source, pretrained, self._placeholder, self._marker) if source else None
        if check and self._template:
            self._template.check_syntax()


def _masked(message: Message, mask: Mask) -> Message:
    if message["role"] != "user":
        return message
    content = message["content"]
    if isinstance(content, str):
        return message | {"content": mask.hide([content])[0]}
    texts = iter(mask.hide([part["text"] for part in content if "text" in part]))
    return message | {
        "content": [part | {"text": next(texts)} if "text" in part else part for part in content]
    }


def _as_list(images: Any) -> list[Any]:
    if images is None:
        return []
    is_stack = isinstance(images, np.ndarray) and images.ndim == 4
    return list(images) if is_stack or isinstance(images, list | tuple) else [images]


def _as_token_ids(prompt: Any) -> list[int]:
    values = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(values, Sequence) or isinstance(values, bytes | bytearray):
        raise InputError(f"A prompt is text or a list of token ids, not {reprlib.repr(prompt)}.")
    for value in values:
        if isinstance(value, bool) or not isinstance(value, int | np.integer):
            hint = " Give a conversation as messages=." if isinstance(value, Mapping) else ""
            raise InputError(f"Token ids must be integers, not {reprlib.repr(value)}.{hint}")
    return [int(value) for value in values]


def _contains(token_ids: list[int], run: list[int]) -> bool:
    return any(token_ids[i : i + len(run)] == run for i, token in enumerate(token_ids) if token == run[0])
