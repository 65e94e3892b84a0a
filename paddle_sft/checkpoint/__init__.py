"""A run's folder: its lock, its checkpoints, and where a run starts. Only `optimizer_state` imports Paddle."""
