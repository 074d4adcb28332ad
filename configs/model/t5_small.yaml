_target_: seq2seq.Seq2Seq
name: google-t5/t5-small
learning_rate: 1e-3
max_source_length: 128
max_target_length: 64
