"""The distinct faults behind the survey's blames, each with a reproducer. The grouping is model-labelled."""

from typing import NamedTuple


class Fault(NamedTuple):
    title: str
    # The blames that it explains, as "backend operator" and then maybe a format or a case.
    blames: str
    # Statements, and then expressions for the library's result and for the right one.
    setup: str
    got: str
    exact: str
    # The format of the result, or "" for a shape.
    dtype: str = "float32"


_X64 = 'jax.config.update("jax_enable_x64", True)'
_TORCH64, _PADDLE64 = "dtype=torch.float64", '"float64"'
FAULTS = {
    "Wrong results": (
        Fault(
            "torch's `matrix_exp` does not compute the exponential in 16 bits",
            "torch matrix_exp float16, torch matrix_exp bfloat16",
            "x = torch.eye(2, dtype=torch.bfloat16)",
            "torch.linalg.matrix_exp(x)[0, 0]",
            "mp.e",
            "bfloat16",
        ),
        Fault(
            "Paddle's `svdvals` flattens the batch axes",
            "paddle svdvals",
            "x = paddle.ones([2, 3, 6, 4])",
            "paddle.linalg.svdvals(x).shape",
            "np.linalg.svdvals(x.numpy()).shape",
            "",
        ),
        Fault(
            "Paddle's softmax treats logits more than 64 below the largest as 64 below it",
            "paddle softmax, paddle log_softmax, paddle cross_entropy",
            "x = paddle.to_tensor([0.0, -100.0])",
            "paddle.nn.functional.log_softmax(x)[1]",
            "-100 - mp.log1p(mp.exp(-100))",
        ),
        Fault(
            "Paddle's float16 `exp` gives about 1e-5 for arguments near -56",
            "paddle exp float16",
            'x = paddle.full([64], -55.625, "float16")',
            "paddle.exp(x)[0]",
            "mp.exp(-55.625)",
            "float16",
        ),
        Fault(
            "JAX's `polygamma` is wrong for negative arguments near -10",
            "jax polygamma",
            "x = jnp.float32(-9.875)",
            "jax.scipy.special.polygamma(1, x)",
            "mp.psi(1, -9.875)",
        ),
    ),
    "Overflow and underflow, where the result is in range": (
        Fault(
            "`i0` and `i1` overflow with `exp(x)`, in torch, Paddle and JAX",
            "torch i0, torch i1, paddle i0, paddle i1, jax i0, jax i1",
            "x = torch.tensor(90.0)",
            "torch.special.i0(x)",
            "mp.besseli(0, 90)",
        ),
        Fault(
            "NumPy and JAX hold sums of squares in float16",
            "numpy vector_norm, jax vector_norm, numpy var float16, numpy std float16",
            "x = np.array([300, 400], np.float16)",
            "np.linalg.vector_norm(x)",
            "mp.hypot(300, 400)",
            "float16",
        ),
        Fault(
            "JAX's `sigmoid` and `silu` give 0 in float16 where `exp(-x)` overflows",
            "jax sigmoid, jax silu",
            "x = jnp.float16(-12)",
            "jax.nn.silu(x)",
            "-12 * mp.sigmoid(-12)",
            "float16",
        ),
        Fault(
            "JAX flushes subnormal results to zero",
            "jax cumprod, jax softmax, jax gelu, jax log_sigmoid, jax gamma large",
            "x = jnp.full(2, 2.0**-65, jnp.float32)",
            "jnp.cumprod(x)[1]",
            "mp.mpf(2) ** -130",
        ),
        Fault(
            "Paddle's float32 `exp` never falls below 3e-39",
            "paddle exp",
            "x = paddle.full([64], -120.0)",
            "paddle.exp(x)[0]",
            "mp.exp(-120)",
        ),
        Fault(
            "SciPy's `jv` gives 0 for a subnormal result",
            "scipy bessel_j",
            "",
            "scipy.special.jv(95, 0.04)",
            "mp.besselj(95, 0.04)",
            "float64",
        ),
    ),
    "Cancellation": (
        Fault(
            "`gelu` loses its left tail in torch, Paddle and ONNX Runtime, and so does torch's `ndtr`",
            "torch gelu, torch ndtr, paddle gelu, onnxruntime gelu",
            "x = torch.tensor(-6.0)",
            "torch.special.ndtr(x)",
            "mp.ncdf(-6)",
        ),
        Fault(
            "Paddle's `softplus`, `log_sigmoid` and `mish` give 0 in their tails",
            "paddle softplus, paddle log_sigmoid, paddle mish",
            "x = paddle.to_tensor(20.0)",
            "paddle.nn.functional.log_sigmoid(x)",
            "-mp.log1p(mp.exp(-20))",
        ),
        Fault(
            "ONNX Runtime's `Sigmoid` gives 0 in its left tail",
            "onnxruntime sigmoid",
            "header = '<ir_version: 10, opset_import: [\"\" : 21]>'\n"
            'model = onnx.parser.parse_model(header + "g (float[1] x) => (float[1] y) { y = Sigmoid(x) }")\n'
            "session = onnxruntime.InferenceSession(model.SerializeToString())",
            'session.run(None, {"x": np.float32([-20])})[0][0]',
            "mp.sigmoid(-20)",
        ),
        Fault(
            "`elu` loses digits near 0, in Paddle and ONNX Runtime",
            "paddle elu, onnxruntime elu",
            "x = paddle.to_tensor(-1e-6)",
            "paddle.nn.functional.elu(x)",
            "mp.expm1(float(x))",
        ),
        Fault(
            "Paddle's `erfinv` loses digits near 0",
            "paddle erfinv",
            "x = paddle.to_tensor(1e-6)",
            "paddle.erfinv(x)",
            "mp.erfinv(float(x))",
        ),
        Fault(
            "JAX's `log_ndtr` loses digits for positive arguments",
            "jax log_ndtr",
            "x = jnp.float32(4.5)",
            "jax.scipy.special.log_ndtr(x)",
            "mp.log(mp.ncdf(4.5))",
        ),
        Fault(
            "`cdist` takes squared distances from a matrix product above 25 rows, in torch and Paddle",
            "torch cdist, paddle cdist",
            "x, y = torch.full((26, 1), 1.0), torch.full((26, 1), 1.0001)",
            "torch.cdist(x, y)[0, 0]",
            "mp.mpf(float(y[0, 0])) - 1",
        ),
        Fault(
            "JAX's `standardize` and Paddle's normalisations lose the variance of values far from 0",
            "jax layer_norm, paddle group_norm, paddle layer_norm far, paddle batch_norm far",
            "x = jnp.float32([10000, 10001])",
            "jax.nn.standardize(x, epsilon=1e-5)[1]",
            "0.5 / mp.sqrt(0.25 + mp.mpf(1e-5))",
        ),
    ),
    "Steps in too narrow a format": (
        Fault(
            "NumPy adds up bfloat16 in bfloat16, and so do the functions built on it",
            "numpy sum, numpy mean, numpy var, numpy std, numpy softmax, scipy softmax, scipy log_softmax",
            "x = np.ones(1000, ml_dtypes.bfloat16)",
            "x.sum()",
            "mp.fsum([1] * 1000)",
            "bfloat16",
        ),
        Fault(
            "NumPy and JAX keep running totals in 16 bits",
            "numpy cumsum, numpy logcumsumexp, numpy einsum, jax cumsum",
            "x = np.ones(4000, np.float16)",
            "x.cumsum()[-1]",
            "mp.fsum([1] * 4000)",
            "float16",
        ),
        Fault(
            "NumPy's `ifft` of float16 gives complex64, but rounds 1/n to float16",
            "numpy ifft",
            "x = np.ones(100, np.float16)",
            "np.fft.ifft(x)[0].real",
            "mp.fsum([1] * 100) / 100",
        ),
        Fault(
            "JAX's attention is only as accurate as float32",
            "jax attention",
            f"{_X64}\nq, k = jnp.ones((1, 1, 1)), jnp.array([[[0.0]], [[1.0]]])",
            "jax.nn.dot_product_attention(q, k, k)[0, 0, 0]",
            "mp.sigmoid(1)",
            "float64",
        ),
        Fault(
            "Paddle's `layer_norm` and `batch_norm` hold `epsilon` in float32",
            "paddle layer_norm, paddle batch_norm",
            f"x = paddle.to_tensor([[-0.001, 0.001]], {_PADDLE64})",
            "paddle.nn.functional.layer_norm(x, [2], epsilon=1e-5)[0, 1]",
            "0.001 / mp.sqrt(mp.mpf(0.001) ** 2 + 1e-5)",
            "float64",
        ),
    ),
    "Approximations with fewer digits than the format": (
        Fault(
            "torch's Bessel functions in float64",
            "torch bessel_j0, torch bessel_j1, torch bessel_y0, torch bessel_y1",
            f"x = torch.tensor(5.1, {_TORCH64})",
            "torch.special.bessel_j0(x)",
            "mp.j0(5.1)",
            "float64",
        ),
        Fault(
            "torch's trigamma function in float64",
            "torch polygamma",
            f"x = torch.tensor(1.0, {_TORCH64})",
            "torch.polygamma(1, x)",
            "mp.psi(1, 1)",
            "float64",
        ),
        Fault(
            "torch's `matrix_exp` of a small matrix in float64",
            "torch matrix_exp",
            f"x = torch.eye(2, {_TORCH64}) * 0.04",
            "torch.linalg.matrix_exp(x)[0, 0]",
            "mp.exp(0.04)",
            "float64",
        ),
        Fault(
            "JAX's and Paddle's `matrix_exp` at some norms",
            "jax matrix_exp, paddle matrix_exp",
            f"x = paddle.eye(2, dtype={_PADDLE64}) * 10.5",
            "paddle.linalg.matrix_exp(x)[0, 0]",
            "mp.exp(10.5)",
            "float64",
        ),
        Fault(
            "SciPy's `expm` of a positive matrix",
            "scipy matrix_exp",
            "x = np.full((5, 5), 0.75)",
            "scipy.linalg.expm(x)[0, 1]",
            "mp.expm1(3.75) / 5",
            "float64",
        ),
        Fault(
            "JAX's `atanh` in float64",
            "jax atanh",
            _X64,
            "jnp.arctanh(0.4117)",
            "mp.atanh(0.4117)",
            "float64",
        ),
        Fault(
            "JAX's `lgamma` where it is small, and `gamma` near 0",
            "jax lgamma, jax gamma",
            "x = jnp.float32(1.99)",
            "jax.scipy.special.gammaln(x)",
            "mp.loggamma(float(x))",
        ),
    ),
}
