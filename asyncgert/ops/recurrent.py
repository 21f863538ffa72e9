"""RNN, GRU and LSTM. The reference ignores their sequence lengths, clipping and most activations."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from asyncgert.ops.dtypes import like, widen
from asyncgert.ops.elementwise import relu, sigmoid, softsign
from asyncgert.ops.registry import operator
from asyncgert.ops.spec import Array, Body

Activation = Callable[[Array], Array]
State = tuple[Array, ...]

# Each function, and the defaults of the alpha and beta that it takes.
_ACTIVATIONS: dict[str, tuple[Body, tuple[float, ...]]] = {
    "relu": (relu, ()),
    "tanh": (np.tanh, ()),
    "sigmoid": (sigmoid, ()),
    "softsign": (softsign, ()),
    "softplus": (lambda x: np.logaddexp(x, 0), ()),
    "leakyrelu": (lambda a, x: np.where(x < 0, a * x, x), (0.01,)),
    "thresholdedrelu": (lambda a, x: np.where(x > a, x, 0), (1.0,)),
    "elu": (lambda a, x: np.where(x < 0, a * np.expm1(x), x), (1.0,)),
    "affine": (lambda a, b, x: a * x + b, (1.0, 0.0)),
    "scaledtanh": (lambda a, b, x: a * np.tanh(b * x), (1.0, 1.0)),
    "hardsigmoid": (lambda a, b, x: np.clip(a * x + b, 0, 1), (0.2, 0.5)),
}


@dataclass(frozen=True)
class _Cell:
    """One direction of a layer. A step takes the projected input and the state, and returns the next."""

    weights: Array
    bias: Array
    peepholes: Array
    activations: list[Activation]
    clip: float | None
    linear_before_reset: int
    input_forget: int

    def gate(self, activation: int, x: Array) -> Array:
        return self.activations[activation](x if self.clip is None else x.clip(-self.clip, self.clip))

    def rnn(self, x: Array, hidden: Array) -> State:
        return (self.gate(0, x + hidden @ self.weights.T + self.bias),)

    def gru(self, x: Array, hidden: Array) -> State:
        size = hidden.shape[1]
        gates = self.gate(0, x[:, :-size] + hidden @ self.weights[:-size].T + self.bias[:-size])
        update, reset = gates[:, :size], gates[:, size:]
        if self.linear_before_reset:
            recalled = reset * (hidden @ self.weights[-size:].T + self.bias[-size:])
        else:
            recalled = (reset * hidden) @ self.weights[-size:].T + self.bias[-size:]
        return ((1 - update) * self.gate(1, x[:, -size:] + recalled) + update * hidden,)

    def lstm(self, x: Array, hidden: Array, memory: Array) -> State:
        admit, emit, keep, news = np.split(x + hidden @ self.weights.T + self.bias, 4, 1)
        peep_admit, peep_emit, peep_keep = self.peepholes.reshape(3, -1)
        admit = self.gate(0, admit + peep_admit * memory)
        keep = 1 - admit if self.input_forget else self.gate(0, keep + peep_keep * memory)
        memory = keep * memory + admit * self.gate(1, news)
        return self.gate(0, emit + peep_emit * memory) * self.activations[2](memory), memory


def _activations(
    names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]
) -> Iterator[Activation]:
    parameters = iter(alphas), iter(betas)
    for name in names:
        function, defaults = _ACTIVATIONS[name.lower()]
        yield functools.partial(function, *map(next, parameters, defaults))


def _layer(step: Callable[..., State], states: int, default_activations: list[str]) -> Body:
    def body(
        x: Array,
        input_weights: Array,
        weights: Array,
        biases: Array | None = None,
        lengths: Array | None = None,
        hidden: Array | None = None,
        memory: Array | None = None,
        peepholes: Array | None = None,
        /,
        *,
        activation_alpha: Sequence[float] = (),
        activation_beta: Sequence[float] = (),
        activations: Sequence[str] = (),
        clip: float | None = None,
        direction: str = "forward",
        hidden_size: int | None = None,
        input_forget: int = 0,
        layout: int = 0,
        linear_before_reset: int = 0,
        outputs: int,
    ) -> Any:
        def time_major(array: Array) -> Array:
            return widen(array.swapaxes(0, 1) if layout else array)

        series = time_major(x)
        (steps, batch, _), (directions, width, size) = series.shape, weights.shape
        zeros = functools.partial(np.zeros, dtype=series.dtype)
        history = zeros((steps, directions, batch, size))
        carried = [
            zeros(history.shape[1:]) if s is None else time_major(s).copy() for s in (hidden, memory)[:states]
        ]
        functions = _activations(
            activations or default_activations * directions, activation_alpha, activation_beta
        )
        for side in range(directions):
            bias = zeros(2 * width) if biases is None else widen(biases[side])
            cell = _Cell(
                widen(weights[side]),
                bias[width:],
                zeros(3 * size) if peepholes is None else widen(peepholes[side]),
                [next(functions) for _ in default_activations],
                clip,
                linear_before_reset,
                input_forget,
            )
            projected = np.tensordot(series, widen(input_weights[side]), (2, 1)) + bias[:width]
            for time in range(steps)[:: -1 if side or direction == "reverse" else 1]:
                live = slice(None) if lengths is None else time < lengths
                new = step(cell, projected[time, live], *(state[side, live] for state in carried))
                for state, value in zip(carried, new, strict=True):
                    state[side, live] = value
                history[time, side, live] = new[0]
        if layout:
            history, carried = history.transpose(2, 0, 1, 3), [state.swapaxes(0, 1) for state in carried]
        return tuple(like(result, x) for result in (history, *carried))

    return body


operator("RNN")(_layer(_Cell.rnn, 1, ["tanh"]))
operator("GRU")(_layer(_Cell.gru, 1, ["sigmoid", "tanh"]))
operator("LSTM")(_layer(_Cell.lstm, 2, ["sigmoid", "tanh", "tanh"]))
