"""Direct preference optimization: learning from a chosen and a rejected answer to the same prompt."""
