"""A model as the files that a serving engine loads. Nothing here imports Paddle."""
