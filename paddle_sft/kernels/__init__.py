"""The operators that take the time. Each has a portable form, and faster ones by device."""
