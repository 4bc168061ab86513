"""Tokenizes pairs into a T5's samples."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Self

import numpy as np

from megalith.indexed_data import PairSamples, Records, RecordWriter, pair_batch
from megalith.tokenize import Tokenizer
from megalith.train.checkpoint.prompts import PromptFormat
from megalith.train.tasks.pairs.pair_format import PairFormat
from megalith.train.tasks.pairs.settings import PairFiles
from megalith.train.tasks.pairs.texts import nonblank_pairs
from megalith.train.tasks.shared.cutting import warn_of_cuts, without_middle
from megalith.train.tasks.shared.streaming import cached, chunks


@dataclass(frozen=True)
class PairEncoder:
    """Cuts pairs to length and gives them their special tokens."""

    tokenizer: Tokenizer
    start_id: int
    """The token with which the decoder starts."""
    prompts: PromptFormat
    """How a source is cut and wrapped. Its `max_new_tokens` is the most tokens of a target."""

    @classmethod
    def of(cls, tokenizer: Tokenizer, files: PairFiles, allow_special: bool | None) -> Self:
        """Returns the encoder that a run's settings give these files. The tokenizer must have padding and EOS."""
        assert tokenizer.pad_id is not None and tokenizer.eos_id is not None
        start_id = tokenizer.pad_id if files.pad_as_bos or tokenizer.bos_id is None else tokenizer.bos_id
        prompts = PromptFormat(
            before=[start_id] if files.add_bos else [],
            after=[tokenizer.eos_id] if files.add_eos else [],
            max_length=files.max_source_length,
            cut=files.cut,
            max_new_tokens=files.max_target_length,
            allow_special=bool(allow_special),
        )
        return cls(tokenizer, start_id, prompts)

    def encode(self, sources: Sequence[str], targets: Sequence[str], file: str) -> PairSamples:
        """Returns the samples of these pairs, in memory. `file` is for error messages."""
        tokenizer, prompts = self.tokenizer, self.prompts
        assert tokenizer.eos_id is not None and prompts.max_length is not None
        return PairSamples(
            sources,
            targets,
            encode=partial(tokenizer.encode_batch, allow_special=prompts.allow_special),
            vocab_size=tokenizer.vocab_size,
            pad_id=tokenizer.pad_id or 0,
            eos_id=tokenizer.eos_id,
            start_id=self.start_id,
            source_bos_id=prompts.before[0] if prompts.before else None,
            source_eos=bool(prompts.after),
            max_source_length=prompts.max_length,
            max_target_length=prompts.max_new_tokens,
            cut=prompts.cut,
            name=file,
        )

    def encode_files(
        self, source_file: str, target_file: str | None, form: PairFormat, cache_dir: str | None
    ) -> "StoredPairs":
        """Returns the samples of files of any size, which are tokenized chunk by chunk into the cache."""
        longest = max(self.prompts.max_length or 0, self.prompts.max_new_tokens)

        def write_samples(writer: RecordWriter) -> dict[str, int]:
            """Tokenizes the pairs into records, and returns how many sources and targets were cut."""
            cuts = Counter[str]()
            for chunk in chunks(nonblank_pairs(source_file, target_file, form), lambda pair: pair):
                sources = [without_middle(source, longest) for source, _ in chunk]
                targets = [without_middle(target, longest) for _, target in chunk]
                samples = self.encode(sources, targets, source_file)
                for row in range(len(samples)):
                    writer.add(*samples.ids(row))
                cuts.update(count_cuts(samples))
            return dict(cuts)

        records = cached(
            write_samples,
            [source_file, target_file],
            cache_dir=cache_dir,
            tokenizer=self.tokenizer,
            settings=("pairs", form, astuple(self.prompts)),
        )
        return StoredPairs(records, self.tokenizer.pad_id or 0, self.start_id)

    def warn_of_cuts(self, part: str, file: str, total: int, cuts: Mapping[str, int]) -> None:
        """Warns of the sources, and of the targets, that were cut in a file of `data.<part>`."""
        for side, count in cuts.items():
            what = f"pairs of {file} have their {side} cut on the {self.prompts.cut}"
            warn_of_cuts(count, total, what, f"`data.{part}.max_{side}_length`")


class StoredPairs:
    """Gives the same batches as `PairSamples`, from records of its ids."""

    def __init__(self, records: Records, pad_id: int, start_id: int) -> None:
        self._records, self._pad_id, self._start_id = records, pad_id, start_id
        self.cuts: dict[str, int] = records.facts
        """The `count_cuts` of all the pairs."""

    def __len__(self) -> int:
        return len(self._records)

    def batch(self, indices: np.ndarray) -> dict[str, np.ndarray]:
        """Returns these pairs, padded."""
        pairs = [self._records[index] for index in indices]
        return pair_batch(pairs, pad_id=self._pad_id, start_id=self._start_id)


def count_cuts(samples: PairSamples) -> dict[str, int]:
    """Returns how many pairs had their "source" cut, and how many their "target"."""
    return {"source": samples.num_cut_sources, "target": samples.num_cut_targets}
