"""A tokenizer as the files that transformers opens, usable without importing transformers."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt
import tokenizers

from trainer.data.readers.corpus import Piece
from trainer.data.tokens import byte_level, sentencepiece_model
from trainer.errors import InputError, first_line
from trainer.models import hub
from trainer.models.source import ModelSource
from trainer.runs.stored.reading import fetch_tokenizer
from trainer.settings.urls import is_url
from trainer.storage.files import sha256_json

END_TOKEN = "<|endoftext|>"
MAIN_FILE = "tokenizer.json"
CONFIG_FILE = "tokenizer_config.json"
GENERIC_CLASS = "PreTrainedTokenizerFast"
_TEMPLATE_FILE = "chat_template.jinja"
FILES = (MAIN_FILE, CONFIG_FILE, _TEMPLATE_FILE)
_END_TOKENS = (END_TOKEN, "<|end_of_text|>", "</s>", "<eos>", "[EOS]", "[SEP]")
_DECODE_TOKENS = 1 << 18

Ids = npt.NDArray[np.uint32]


class Tokenizer:
    """A fast tokenizer, with the contents of its files so that it is saved exactly as loaded."""

    def __init__(self, files: Mapping[str, bytes]) -> None:
        self.files = files
        self.backend = tokenizers.Tokenizer.from_buffer(files[MAIN_FILE])
        self.backend.no_truncation()
        self.backend.no_padding()
        self._config: dict[str, Any] = json.loads(files[CONFIG_FILE])
        # bos_token, eos_token and the like, as chat templates know them.
        self.named_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in self._config.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        end = self.named_tokens.get("eos_token")
        self.end_id: int | None = self.backend.token_to_id(end) if end else None

    @classmethod
    def of(cls, backend: tokenizers.Tokenizer) -> "Tokenizer":
        """Wrap a `tokenizers` backend, with a config that transformers can open."""
        # Name the generic class, or transformers would apply the model family's own rules.
        config: dict[str, object] = {
            "tokenizer_class": GENERIC_CLASS,
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        if end := next((end for end in _END_TOKENS if backend.token_to_id(end) is not None), None):
            config |= {"eos_token": end, "pad_token": end}
        main = backend.to_str().encode()
        return cls({MAIN_FILE: main, CONFIG_FILE: json.dumps(config, indent=2).encode()})

    @classmethod
    def beside(cls, folder: Path) -> "Tokenizer | None":
        """The tokenizer that lies in a folder of tokens or weights, if there is one."""
        if not (folder / MAIN_FILE).is_file():
            return None
        return cls._read(folder / MAIN_FILE, with_config=(folder / CONFIG_FILE).is_file())

    @classmethod
    def load(cls, name: str) -> "Tokenizer":
        """Load a tokenizer from a tokenizer.json or .model, a folder, a finished run or the hub."""
        path = fetch_tokenizer(name)
        if path.is_file() and path.suffix != sentencepiece_model.SUFFIX:
            return cls._read(path, with_config=False)
        if tokenizer := cls.beside(path) or cls.beside(path / "model"):
            return tokenizer
        if not path.exists() and not hub.is_hub_name(name):
            raise InputError(
                f"--tokenizer {name}: there is no such file or folder.",
                "Give char, bytes, bpe:N, a name on the hub, or a folder with a tokenizer.",
            )
        commit = None
        if not path.exists():
            path = hub.download(name, None, hub.SMALL_FILES, "tokenizer")
            commit = path.name
        if tokenizer := cls._through_transformers(name, path, commit, trust_remote_code=False):
            return tokenizer
        raise InputError(f"--tokenizer {name} holds no tokenizer.json, nor files to make one.")

    @classmethod
    def of_model(cls, source: ModelSource) -> "Tokenizer | None":
        """A model's tokenizer as transformers loads it, or None if it has none.

        For some families that differs from tokenizer.json.
        """
        if source.adapter and (own := cls.of_model(source.adapter)):
            return own
        if source.manifest:
            return cls.beside(source.path)
        if not any(source.path.glob("*token*")) and not any(source.path.glob("vocab.*")):
            return None
        return cls._through_transformers(
            source.name, source.path, source.revision, trust_remote_code=source.trust_remote_code
        )

    @classmethod
    def _through_transformers(
        cls, name: str, path: Path, revision: str | None, *, trust_remote_code: bool
    ) -> "Tokenizer | None":
        """Load the tokenizer `name`, whose folder, or SentencePiece file, is at `path`."""
        from transformers import AutoTokenizer

        with hub.loading(f"the tokenizer of {name}"), tempfile.TemporaryDirectory() as folder:
            if file := path if path.is_file() else sentencepiece_model.find_in(path):
                loaded = sentencepiece_model.convert(file)
            else:
                # Load by name, since transformers' choice of class depends on it. Stay offline:
                # the files are in the cache, and asking an unreachable hub again takes minutes.
                # Only remote code may need more files.
                loaded = AutoTokenizer.from_pretrained(
                    str(path) if is_url(name) else name,
                    revision=revision,
                    trust_remote_code=trust_remote_code,
                    local_files_only=not trust_remote_code,
                )
            for key in ("is_local", "local_files_only"):  # how it was loaded is no part of it
                loaded.init_kwargs.pop(key, None)
            # Several templates would go to a subfolder; this way they stay in the config.
            loaded.save_pretrained(
                folder, save_jinja_files=not isinstance(loaded.chat_template, dict)
            )
            tokenizer = cls.beside(Path(folder))
        # Given only a model's config, transformers makes up an empty tokenizer.
        return tokenizer if tokenizer and tokenizer.size > len(tokenizer.added_tokens) + 1 else None

    @classmethod
    def _read(cls, path: Path, *, with_config: bool) -> "Tokenizer":
        try:
            if not with_config:
                return cls.of(tokenizers.Tokenizer.from_file(str(path)))
            paths = [path.with_name(name) for name in FILES]
            return cls({file.name: file.read_bytes() for file in paths if file.is_file()})
        except Exception as error:  # tokenizers raises bare Exception
            raise InputError(f"{path} is not a usable tokenizer: {first_line(error)}") from None

    @cached_property
    def size(self) -> int:
        """One more than the largest id, added tokens included."""
        return 1 + int(max(self.backend.get_vocab(with_added_tokens=True).values(), default=-1))

    @cached_property
    def sha256(self) -> str:
        return hashlib.sha256(self.files[MAIN_FILE]).hexdigest()

    @cached_property
    def vocabulary_sha256(self) -> str:
        """The hash of the token-to-id map, which does not depend on how the files are laid out."""
        return sha256_json(self.backend.get_vocab(with_added_tokens=True))

    @cached_property
    def chat_templates(self) -> dict[str, str]:
        """The chat templates by name. Nearly always there is just `default`."""
        if _TEMPLATE_FILE in self.files:
            return {"default": self.files[_TEMPLATE_FILE].decode()}
        found = self._config.get("chat_template") or []
        return (
            {"default": found}
            if isinstance(found, str)
            else {t["name"]: t["template"] for t in found}
        )

    @cached_property
    def added_tokens(self) -> list[str]:
        return [token.content for token in self.backend.get_added_tokens_decoder().values()]

    @cached_property
    def special_tokens(self) -> list[str]:
        added = self.backend.get_added_tokens_decoder().values()
        return [token.content for token in added if token.special]

    @cached_property
    def start_ids(self) -> list[int]:
        """The ids that the tokenizer itself puts before a text: a BOS, or none."""
        encoding = self.backend.encode("a")
        added = encoding.special_tokens_mask
        return list(encoding.ids[: added.index(0)]) if 0 in added else []

    @property
    def document_start(self) -> list[int]:
        """The BOS for a document in a stream; none if the end token before it is that BOS."""
        return [] if self.start_ids == [self.end_id] else self.start_ids

    @property
    def is_of_characters(self) -> bool:
        return self._characters is not None

    def with_chat_template(self, template: str) -> "Tokenizer":
        return self._with({_TEMPLATE_FILE: template.encode()}, chat_template=None)

    def with_chat_templates(self, templates: Mapping[str, str]) -> "Tokenizer":
        """A copy with new text for each of its chat templates."""
        if list(templates) == ["default"]:
            return self.with_chat_template(templates["default"])
        named = [{"name": name, "template": template} for name, template in templates.items()]
        return self._with({}, chat_template=named)

    def with_end_and_pad(self) -> "Tokenizer":
        """A copy that has an end token and a pad token.

        An end token is added if there is none, and the pad token defaults to it.
        """
        if self.end_id is not None:
            return self._with(
                {}, pad_token=self.named_tokens.get("pad_token", self.named_tokens["eos_token"])
            )
        backend = tokenizers.Tokenizer.from_buffer(self.files[MAIN_FILE])
        backend.add_special_tokens([END_TOKEN])
        return self._with(
            {MAIN_FILE: backend.to_str().encode()}, eos_token=END_TOKEN, pad_token=END_TOKEN
        )

    def with_added_tokens(self, tokens: Sequence[tokenizers.AddedToken]) -> "Tokenizer":
        """A copy in which these tokens have the next ids."""
        backend = tokenizers.Tokenizer.from_buffer(self.files[MAIN_FILE])
        backend.add_tokens(list(tokens))
        # transformers prefers this older list, where there is one, to that of the main file.
        older = self._config.get("added_tokens_decoder") and {
            str(index): token.__getstate__()
            for index, token in backend.get_added_tokens_decoder().items()
        }
        main = backend.to_str().encode()
        return self._with({MAIN_FILE: main}, added_tokens_decoder=older or None)

    def _with(self, files: Mapping[str, bytes], **changes: object) -> "Tokenizer":
        """A copy with those files and config keys replaced. None removes a key."""
        config = {key: value for key, value in self._config.items() if key not in changes}
        config |= {key: value for key, value in changes.items() if value is not None}
        return Tokenizer(
            {
                **self.files,
                **files,
                CONFIG_FILE: json.dumps(config, indent=2, sort_keys=True).encode(),
            }
        )

    def save(self, folder: Path) -> None:
        for name, content in self.files.items():
            (folder / name).write_bytes(content)

    def can_encode(self, text: str) -> bool:
        table = self._characters
        return table is None or all(table[ord(character)] >= 0 for character in text)

    def encode(self, text: str, *, follows: bool = False) -> Ids:
        """Tokenise text, adding no special tokens. `follows` says it continues other text."""
        return self.encode_pieces([Piece(text, not follows)])[0]

    def encode_pieces(self, pieces: Sequence[Piece]) -> list[Ids]:
        if self._characters is not None:
            return [self._encode_characters(piece.text, self._characters) for piece in pieces]
        if self._is_of_plain_bytes:
            return [byte_level.encode_plain_bytes(piece.text, END_TOKEN) for piece in pieces]
        texts = [
            text if starts_document or not self._adds_a_space else text.removeprefix(" ")
            for text, starts_document in pieces
        ]
        encodings = self.backend.encode_batch_fast(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.uint32) for encoding in encodings]

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=True))

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add. A token's text can depend on the one before it."""
        return self.decode([*before, *ids])[len(self.decode(before)) :]

    def count_bytes(self, ids: npt.NDArray[Any]) -> int:
        """The UTF-8 size of the text that these ids stand for; special tokens have none."""
        chunks = (
            ids[first : first + _DECODE_TOKENS] for first in range(0, len(ids), _DECODE_TOKENS)
        )
        if not isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):
            return sum(len(self.decode(chunk.tolist()).encode()) for chunk in chunks)
        # A byte-level token may be part of a character, but each of its symbols is one byte.
        sizes = np.zeros(max(self.size, int(ids.max()) + 1), np.int64)
        for token, index in self.backend.get_vocab(with_added_tokens=False).items():
            sizes[index] = len(token)
        for index, added in self.backend.get_added_tokens_decoder().items():
            sizes[index] = 0 if added.special else len(added.content.encode())
        return sum(int(sizes[chunk].sum()) for chunk in chunks)

    @cached_property
    def _adds_a_space(self) -> bool:
        """Whether the tokenizer puts a space before any text, as SentencePiece does.

        If so, a piece that continues a document must drop its own leading space.
        """

        def ids(*texts: str) -> list[int]:
            encodings = self.backend.encode_batch_fast(list(texts), add_special_tokens=False)
            return [token for encoding in encodings for token in encoding.ids]

        return ids("a", " b") != ids("a b") == ids("a", "b")

    @cached_property
    def _is_of_plain_bytes(self) -> bool:
        return byte_level.is_plain_bytes(self.backend, END_TOKEN)

    @cached_property
    def _characters(self) -> npt.NDArray[np.int32] | None:
        """A table of each code point's id (or -1), or None if this is no character tokenizer."""
        backend = self.backend
        vocabulary = backend.get_vocab(with_added_tokens=True)
        vocabulary.pop(END_TOKEN, None)
        if backend.pre_tokenizer or backend.normalizer or any(len(key) != 1 for key in vocabulary):
            return None
        table = np.full(0x110000, -1, np.int32)
        table[[ord(character) for character in vocabulary]] = list(vocabulary.values())
        return table

    def _encode_characters(self, text: str, table: npt.NDArray[np.int32]) -> Ids:
        """Tokenise by table lookup, and refuse an unknown character.

        The library would drop that character silently, and is far slower.
        """
        parts = []
        for part in [text] if self.end_id is None else text.split(END_TOKEN):
            ids = table[np.frombuffer(part.encode("utf-32-le"), "<u4")]
            if len(ids) and ids.min() < 0:
                unknown = part[int(ids.argmin())]
                raise InputError(
                    f"The character {unknown!r} (U+{ord(unknown):04X}) is not in this character "
                    "tokenizer, which knows only the text that it was made from.",
                    "Take it out, or train with --tokenizer bytes or bpe:N, which take any text.",
                )
            parts += [ids, np.array([self.end_id or 0])]
        return np.concatenate(parts[:-1]).astype(np.uint32)
