# A small T5 in Google's v1.1 form, pretrained from nothing by span corruption.
run_dir: runs/t5-pretrain-small
model: {family: t5, num_layers: 2, hidden_size: 128, num_heads: 4, ffn_size: 320, positions: relative,
        norm: rmsnorm, gated: true, bias: false, output_bias: false, hidden_dropout: 0.0, attention_dropout: 0.0}
tokenizer: {type: SentencePieceTokenizer, model: "???", extra_ids: 100}
data: {prefixes: "???", split: "95,5,0", seq_length: 128, decoder_length: 48}
batch: {micro_size: 16}
duration: {steps: 1000}
optimizer: {lr: 3.0e-3, beta2: 0.98}
schedule: {kind: cosine, warmup: 100}
validation: {every: 250, batches: 20}
