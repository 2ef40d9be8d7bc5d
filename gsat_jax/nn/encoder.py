"""The protocol through which G-SAT and the candidate-set tracker encode a turn. `models/encoders.py` selects one."""

from collections.abc import Mapping
from typing import Any, ClassVar, Protocol, Self

from jaxtyping import Array, Bool, Float

from gsat_jax.nn.layers import TokenLookup


class Encoder(Protocol):
    """A Flax module from `(inputs, mask)` to `(states, summary)`. Padding follows the tokens, and changes no result.

    It has two stages. `project_tokens` maps each token independently, so a caller may cache its result for each word.
    `encode_projections` is the rest. An attention encoder adds positions in the second stage.
    """

    parameter_name: ClassVar[str]
    """The key of its parameters in a saved model. Flax derives their initial values from it too."""
    is_single_threaded: ClassVar[bool]
    """Whether its kernels are so small that a CPU serves it fastest with `SINGLE_THREAD_OPTIONS`."""

    @property
    def output_dim(self) -> int:
        """The width of a state and of the summary."""

    @property
    def projection_dim(self) -> int:
        """The width of a token's projection."""

    def __call__(
        self, inputs: Float[Array, "token input"], mask: Bool[Array, " token"], *, skip_padding: bool = False
    ) -> tuple[Float[Array, "token dim"], Float[Array, " dim"]]:
        """Runs both stages. `skip_padding` permits a dynamic length: the caller neither differentiates nor vmaps."""

    def project_tokens(self, inputs: Float[Array, "token input"]) -> Float[Array, "token projection"]:
        """Returns a row for each token that depends on no other token and not on its position."""

    def encode_projections(
        self, projections: Float[Array, "token projection"] | TokenLookup, mask: Bool[Array, "*batch token"]
    ) -> tuple[Float[Array, "*batch token dim"], Float[Array, "*batch dim"]]:
        """Returns the states and the summary from the results of `project_tokens`.

        A `TokenLookup` reads cached projections, for inference only. It permits batch axes and must return zeros at
        padding, where the states are then unspecified.
        """

    def bind(self, variables: Mapping[str, Any]) -> Self:
        """Inherited from Flax: returns the encoder with `variables`, for use outside a module."""

    def copy(self, *, name: str) -> Self:
        """Inherited from Flax: returns the encoder as the submodule `name` of the calling compact module."""
