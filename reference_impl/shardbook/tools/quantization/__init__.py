"""What ``quantize`` and ``perplexity`` are made of."""
