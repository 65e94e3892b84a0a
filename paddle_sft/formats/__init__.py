"""The files that models come in: Hugging Face's, PaddleNLP's, compressed-tensors and GGUF's types. No Paddle here."""
