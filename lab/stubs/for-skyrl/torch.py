"""SkyRL's JAX back end imports torch, which it uses only for images."""

# Too old for transformers, which therefore leaves it alone.
__version__ = "0"


class Tensor:
    """For annotations and `isinstance`."""


class dtype:  # noqa: N801
    """For annotations."""
