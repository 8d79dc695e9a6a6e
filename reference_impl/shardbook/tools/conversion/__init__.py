"""The steps of a conversion: what every target shares, what each one needs, and the tokenizer."""
