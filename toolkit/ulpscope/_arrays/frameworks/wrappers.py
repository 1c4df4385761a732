"""Ways to run a forward function. Each stands alone, since it is copied into generated code."""

from __future__ import annotations

from typing import Any


def gradient(forward: Any, inputs: Any, index: int) -> Any:
    """The vector-Jacobian product for one input. The last of `inputs` is the output's gradient."""
    *inputs, dy = inputs
    framework = type(inputs[index]).__module__.partition(".")[0]
    if framework == "torch":
        import torch

        with torch.enable_grad():
            inputs = [x.detach().requires_grad_(i == index) for i, x in enumerate(inputs)]
            return torch.autograd.grad(forward(*[x.clone() for x in inputs]), inputs[index], dy)[0]
    if framework == "paddle":
        import paddle

        with paddle.enable_grad():
            # All gradients are asked for, since grid_sample's kernel crashes if that of x is not.
            wanted = [
                inputs[index],
                *(x for i, x in enumerate(inputs) if i != index and x.is_floating_point()),
            ]
            for x in wanted:
                x.stop_gradient = False
            found = paddle.grad([forward(*inputs)], wanted, [dy], allow_unused=len(wanted) > 1)[0]
            if found is None:
                raise RuntimeError("Paddle gives no gradient for this input")
            return found
    raise NotImplementedError(
        "only torch, Paddle and JAX can differentiate a function; use on('torch', fn), or give a backward "
        "function that takes the inputs and then dy"
    )


def run_on_lite(forward: Any, inputs: Any) -> Any:
    """Save a function of Paddle tensors as a model, and run that on Paddle-Lite's CPU kernels."""
    import platform
    import tempfile
    import warnings

    import paddle
    from paddlelite import lite

    for x in inputs:
        if x.dtype.name not in ("float32", "int32", "int64"):
            # It would read the bytes as float32, with only a line in its log.
            raise NotImplementedError(f"Paddle-Lite takes no {x.dtype.name} input")
    paddle.enable_static()
    try:
        model = paddle.static.Program()
        with paddle.static.program_guard(model, paddle.static.Program()):
            feeds = [paddle.static.data(f"in{i}", x.shape, x.dtype.name) for i, x in enumerate(inputs)]
            output = forward(*feeds)
            # Its Python binding returns a bool tensor as the first element, repeated.
            is_bool = output.dtype == paddle.bool
            output = paddle.cast(output, "int32") if is_bool else output
        with tempfile.TemporaryDirectory() as folder, warnings.catch_warnings():
            warnings.simplefilter("ignore")
            executor = paddle.static.Executor(paddle.CPUPlace())
            paddle.static.save_inference_model(f"{folder}/model", feeds, [output], executor, program=model)
            open(f"{folder}/model.pdiparams", "ab").close()
            config = lite.CxxConfig()
            config.set_model_file(f"{folder}/model.pdmodel")
            config.set_param_file(f"{folder}/model.pdiparams")
            cpu = lite.TargetType.X86 if platform.machine() in ("x86_64", "AMD64") else lite.TargetType.ARM
            precisions = (lite.PrecisionType.FP32, lite.PrecisionType.INT32, lite.PrecisionType.INT64)
            config.set_valid_places(
                [lite.Place(t, p) for t in (cpu, lite.TargetType.Host) for p in precisions]
            )
            predictor = lite.create_paddle_predictor(config)
    finally:
        paddle.disable_static()
    for i, x in enumerate(inputs):
        predictor.get_input_by_name(f"in{i}").from_numpy(x.copy("C"))
    predictor.run()
    result = predictor.get_output(0).numpy().copy()
    return result != 0 if is_bool else result


def run_on_jax(forward: Any, inputs: Any, index: Any = None) -> Any:
    """Call a function of JAX arrays on the CPU, or with `index` take its gradient as `gradient` does."""
    import jax
    import jax.experimental

    # Unless it is told otherwise, JAX narrows 64-bit inputs without a word.
    wide = any(x.dtype.name in ("float64", "complex128", "int64", "uint64") for x in inputs)
    home = jax if hasattr(jax, "enable_x64") else jax.experimental
    with home.enable_x64(wide or jax.config.jax_enable_x64), jax.default_device(jax.devices("cpu")[0]):
        arrays = [jax.numpy.array(x) for x in inputs]
        if index is None:
            return forward(*arrays)
        *arrays, dy = arrays
        pull = jax.vjp(lambda x: forward(*arrays[:index], x, *arrays[index + 1 :]), arrays[index])[1]
        return pull(dy.conj())[0].conj()


def run_on_onnx(forward: Any, inputs: Any) -> Any:
    """`forward` gives a result, or nodes in ONNX's text syntax that compute `out` from its arguments."""
    import re

    import onnx
    import onnxruntime

    nodes = forward(*inputs)
    if not isinstance(nodes, str):
        return nodes
    feeds = {name: inputs[i].copy("C") for i, name in enumerate(forward.__code__.co_varnames[: len(inputs)])}
    graph = onnx.parser.parse_graph(f"side () => () {{ {nodes} }}")
    for name, x in feeds.items():
        if x.dtype.kind not in "biuf" or x.dtype.name.startswith("float8"):
            raise NotImplementedError(f"ONNX Runtime takes no {x.dtype.name} array")
        kind = onnx.helper.np_dtype_to_tensor_dtype(x.dtype)
        graph.input.append(onnx.helper.make_tensor_value_info(name, kind, x.shape))
    graph.output.append(onnx.helper.make_empty_tensor_value_info("out"))
    model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", 21)], ir_version=10)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    try:
        session = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    except Exception as error:
        if re.search("NOT_IMPLEMENTED|Type Error|unsupported type", str(error)):
            raise NotImplementedError(f"ONNX Runtime has no kernel for {inputs[0].dtype.name}") from error
        raise
    return session.run(None, feeds)[0]


# These backends' functions get NumPy arrays, through a wrapper.
RUNNERS: dict[str | None, Any] = {"paddlelite": run_on_lite, "jax": run_on_jax, "onnxruntime": run_on_onnx}
