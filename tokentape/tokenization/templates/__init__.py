"""Loading tokenizers, and rendering a Chat request so that each character knows its source."""
