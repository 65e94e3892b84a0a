"""Metrics that follow from a set's references: stopping, tool calls, JSON and labels. Nothing here needs a model."""
