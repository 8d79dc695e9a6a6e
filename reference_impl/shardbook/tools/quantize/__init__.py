"""The tools ``quantize`` and ``perplexity``. Start with `quantization`, then read `layers` and `algorithms`.

A quantized weight is a small number, its *code*, times a *step* that many weights share. *Calibration* runs the model
on some text, cut into equal *windows* of tokens, to learn what the inputs of each linear layer are like.
The two outputs, `to_qnemo` and `to_hf`, differ only in what `layout` lists.
"""
