"""Distillation: learning a teacher's distribution over the next token, beside the rows' own tokens."""
