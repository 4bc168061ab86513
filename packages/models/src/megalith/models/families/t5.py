"""T5, in Google's forms (v1.0, v1.1 and Flan) and in Megatron's."""

from typing import Any

from torch import Tensor, nn

from ..config import T5Config
from ..layers.attention import Context, Memory
from ..layers.embeddings import make_embedding
from ..layers.final_states import FinalStates, Readout, own_losses
from ..layers.heads import VocabularyHead, vocab_size
from ..layers.stack import Stack
from ..ops.sequences import Sequences
from ..packing import Packing


class T5(nn.Module):
    """An encoder and a decoder that share their token embeddings. Made by `build_model`."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = make_embedding(vocab_size(config), config.hidden_size)
        layers = config.layers()
        self.encoder = Stack(config, layers[: config.num_layers], final_dropout=config.final_dropout)
        self.decoder = Stack(
            config,
            layers[config.num_layers :],
            final_dropout=config.final_dropout,
            has_table=not config.share_positions,
        )
        self.token_head = VocabularyHead(config, bias=config.output_bias)
        self.readout: Readout = own_losses

    def stacks(self) -> list[Stack]:
        return [self.encoder, self.decoder]

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.blocks, *self.decoder.blocks]

    def forward(
        self,
        *,
        tokens: Tensor,
        real: Tensor,
        slots: Tensor,
        decoder_tokens: Tensor,
        decoder_real: Tensor,
        decoder_slots: Tensor,
        predicted: Tensor,
        labels: Tensor,
        stage: range | None = None,
        hidden: Tensor | None = None,
        memory: Tensor | None = None,
        readout: Readout | None = None,
        **task_inputs: Any,
    ) -> dict[str, Tensor]:
        """Returns the summed loss of the inputs that `prepare_batch` made.

        With `stage`, only those blocks run, on the `hidden` and `memory` that earlier stages returned.
        `readout` replaces the model's own for this call, and is given the `task_inputs`.
        """
        source, target = Packing(real, slots), Packing(decoder_real, decoder_slots)
        encoder_layers, layers = self.config.num_layers, len(self.blocks())
        stage = stage or range(layers)
        sent = {}
        if memory is None:
            x = self.embedding(tokens) if hidden is None else hidden
            blocks = range(stage.start, min(stage.stop, encoder_layers))
            x, _ = self.encoder(x, Context(source), stage=blocks)
            if stage.stop < encoder_layers:
                return {"hidden": x}
            memory, hidden, sent = x, None, {"memory": x}
        if blocks := range(max(stage.start - encoder_layers, 0), stage.stop - encoder_layers):
            x = self.embedding(decoder_tokens) if hidden is None else hidden
            sent["hidden"], _ = self.decoder(
                x, _decoder_context(memory, source, target), stage=blocks, table=self._table()
            )
        if stage.stop < layers:
            return sent
        x = self._scaled(sent["hidden"].index_select(0, predicted))
        states = FinalStates(x, labels, target, predicted, self.token_head, self.embedding.weight)
        return (readout or self.readout)(states, task_inputs)

    def logits(self, tokens: Tensor, decoder_tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """Returns [batch, target length, vocabulary]. `lengths` are those of the right-padded source tokens."""
        source, target = Packing.of(tokens, lengths), Packing.of(decoder_tokens)
        hidden = self.decode(target.pack(decoder_tokens), self.encode(source.pack(tokens), source, target))
        return target.pad(self.token_head(hidden, self.embedding.weight))

    def hidden_states(
        self, tokens: Tensor, lengths: Tensor | None = None, *, decoder_tokens: Tensor | None = None
    ) -> Tensor:
        """Returns the encoder's output, or given `decoder_tokens` the decoder's.

        It is [batch, length, hidden], with zeros at the padding.
        """
        source = Packing.of(tokens, lengths)
        target = source if decoder_tokens is None else Packing.of(decoder_tokens)
        context = self.encode(source.pack(tokens), source, target)
        assert context.memory is not None
        if decoder_tokens is None:
            return source.pad(context.memory.hidden)
        return target.pad(
            self.decoder(self.embedding(target.pack(decoder_tokens)), context, table=self._table())[0]
        )

    def encode(self, tokens: Tensor, source: Packing, target: Packing) -> Context:
        """Runs the encoder on packed tokens, and gives the context in which to decode the target."""
        memory, _ = self.encoder(self.embedding(tokens), Context(source))
        return _decoder_context(memory, source, target)

    def decode(self, tokens: Tensor, context: Context, positions: Tensor | None = None) -> Tensor:
        """Maps packed target tokens to the [tokens, hidden] states that the head projects."""
        return self._scaled(
            self.decoder(self.embedding(tokens), context, positions=positions, table=self._table())[0]
        )

    def _table(self) -> nn.Module | None:
        return self.encoder.position_embedding if self.config.share_positions else None

    def _scaled(self, hidden: Tensor) -> Tensor:
        return hidden * self.config.hidden_size**-0.5 if self.config.scale_output else hidden


def _decoder_context(memory: Tensor, source: Packing, target: Packing) -> Context:
    return Context(target, memory=Memory(memory, Sequences.between(target, source)))
