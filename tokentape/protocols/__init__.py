"""The wire protocols. Bytes in, values out, no I/O."""
