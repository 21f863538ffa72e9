"""The parts of Python and NumPy that are known to compute from their arguments and do nothing else.

Whatever is not listed counts as having side effects, which costs an exhaustive search time and never a
schedule. Before adding a name, check that it does no I/O, has no state, and leads to no other object's:
`tofile`, `seterr`, `base`, `getattr` and every dunder are missing on purpose.
"""

from __future__ import annotations

import builtins
import functools
import math
import operator

import numpy as np

_BUILTINS = """
    abs all any bool bytes complex dict divmod enumerate filter float frozenset int isinstance len list map
    max min pow range reversed round set slice sorted str sum tuple zip
    ArithmeticError AssertionError Exception FloatingPointError IndexError KeyError NotImplementedError
    OverflowError RuntimeError TypeError ValueError ZeroDivisionError
"""
_OPERATORS = """
    and_ eq floordiv ge getitem gt iadd imul isub itemgetter le lshift lt mul ne neg not_ or_ pos rshift
    setitem sub truediv xor
"""
_METHODS = """
    T mT astype conj fill flat flatten item itemsize nbytes strides tobytes tolist view
    accumulate at reduce reduceat eps kind tiny type
    bit_length count extend get index items keys pop reverse values
"""
_NUMPY = """
    e inf nan newaxis pi dtype errstate finfo iinfo ndarray floating integer issubdtype result_type
    bool bool_ complex64 complex128 float16 float32 float64 int8 int16 int32 int64 intp
    uint8 uint16 uint32 uint64
    arange array asarray ascontiguousarray copy copyto diag empty empty_like eye frombuffer full full_like
    identity indices linspace meshgrid ones ones_like tri tril triu zeros zeros_like
    append array_split atleast_1d atleast_2d block broadcast_arrays broadcast_to column_stack concat
    concatenate delete diagonal expand_dims flip hstack insert moveaxis ndim pad ravel repeat reshape roll
    rot90 shape size split squeeze stack swapaxes tile transpose vstack
    argwhere choose compress fill_diagonal flatnonzero ix_ ndindex nonzero put put_along_axis putmask
    ravel_multi_index select take take_along_axis unravel_index where
    all allclose any array_equal isclose isin
    argmax argmin argpartition argsort bincount digitize histogram partition searchsorted sort unique
    amax amin average count_nonzero cumprod cumsum max mean median min nanmax nanmean nanmin nansum
    percentile prod ptp quantile std sum var
    angle apply_along_axis around clip convolve correlate diff gradient imag interp nan_to_num polyval real
    round sinc vectorize cross dot einsum inner kron outer tensordot trace vdot
    linalg cholesky det eig eigh eigvals inv lstsq matrix_power norm pinv qr slogdet solve svd
    fft fft2 fftn fftshift ifft ifft2 ifftn irfft rfft
    lib stride_tricks sliding_window_view
"""

# A function's code does not say whose attribute it reads, so each must be harmless on every listed object.
ATTRIBUTES = frozenset(
    [
        *f"{_OPERATORS} {_METHODS} {_NUMPY}".split(),
        *(name for name in vars(math) if not name.startswith("_")),
        *(name for name, value in vars(np).items() if isinstance(value, np.ufunc)),
    ]
)


def is_listed(value: object) -> bool:
    """By identity, since a subclass or a ufunc from `np.frompyfunc` may run any code."""
    return id(value) in _objects()


@functools.cache
def _objects() -> dict[int, object]:
    modules = math, operator, np, np.linalg, np.fft, np.lib.stride_tricks
    members = [
        getattr(owner, name) for owner in (*modules, np.ndarray) for name in ATTRIBUTES & {*dir(owner)}
    ]
    functions = [getattr(builtins, name) for name in _BUILTINS.split()]
    return {id(value): value for value in (*modules, *members, *functions)}
