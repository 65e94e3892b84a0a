"""The parts of a decoder. Each is built from its spec."""
