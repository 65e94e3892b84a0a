"""Reading what a model wrote: its reasoning, its text and its tool calls, in the syntax of its chat template."""
