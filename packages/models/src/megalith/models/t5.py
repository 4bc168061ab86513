"""T5, in Google's forms (v1.0, v1.1 and Flan) and in Megatron's."""

from torch import Tensor, nn

from .attention import Context, Memory
from .block import Block, Stack
from .config import T5Config
from .head import VocabularyHead, vocab_size
from .layers import Dropout, make_table
from .packing import Packing


class T5(nn.Module):
    """An encoder and a decoder that share their token embeddings. Made by `build_model`."""

    def __init__(self, config: T5Config) -> None:
        super().__init__()
        self.config = config
        self.embedding = make_table(vocab_size(config), config.hidden_size)
        self.encoder = Stack(config, (Block(config) for _ in range(config.num_layers)), two_sided=True)
        blocks = (Block(config, cross_attention=True) for _ in range(config.decoder_layers))
        self.decoder = Stack(config, blocks, two_sided=False)
        self.final_dropout = Dropout(config.hidden_dropout if config.final_dropout else 0.0)
        self.token_head = VocabularyHead(config, bias=config.output_bias)

    def blocks(self) -> list[nn.Module]:
        return [*self.encoder.blocks.values(), *self.decoder.blocks.values()]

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
    ) -> dict[str, Tensor]:
        """The summed loss of the inputs that `prepare_batch` made."""
        context = self.encode(tokens, Packing(real, slots), Packing(decoder_real, decoder_slots))
        hidden = self.decode(decoder_tokens, context).index_select(0, predicted)
        return {"token_loss": self.token_head(hidden, self.embedding.weight, labels)}

    def logits(self, tokens: Tensor, decoder_tokens: Tensor, lengths: Tensor | None = None) -> Tensor:
        """[batch, target length, vocabulary]. `lengths` are those of the right-padded source tokens."""
        source, target = Packing.of(tokens, lengths), Packing.of(decoder_tokens)
        hidden = self.decode(target.pack(decoder_tokens), self.encode(source.pack(tokens), source, target))
        return target.pad(self.token_head(hidden, self.embedding.weight))

    def encode(self, tokens: Tensor, source: Packing, target: Packing) -> Context:
        """Runs the encoder on packed tokens, and gives the context in which to decode the target."""
        mask = source.key_mask()
        hidden, _ = self.encoder(self.embedding(tokens), Context(source, mask))
        return Context(
            target, causal=True, memory=Memory(self.final_dropout(hidden), source), memory_mask=mask
        )

    def decode(self, tokens: Tensor, context: Context, past: int = 0) -> Tensor:
        """Packed target tokens to the [tokens, hidden] states that the head projects."""
        hidden = self.final_dropout(self.decoder(self.embedding(tokens), context, past=past)[0])
        return hidden * self.config.hidden_size**-0.5 if self.config.scale_output else hidden
