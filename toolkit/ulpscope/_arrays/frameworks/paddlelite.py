"""Paddle-Lite, which runs functions of Paddle tensors as saved models."""

from __future__ import annotations

from typing import Any

from .base import Framework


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


class PaddleLite(Framework):
    name, rank = "paddlelite", 60
    imports = ("paddle", "paddlelite.lite")
    distributions, companions = ("paddlelite",), ("setuptools",)
    own_environment = "lite --python python3.10 paddlelite==2.13rc0 paddlepaddle==2.6.2 'numpy<2'"
    runner = staticmethod(run_on_lite)

    def spelling(self, op: Any) -> str | None:
        """Paddle's, except that there are no gradients."""
        return None if op.forward else op.spelling("paddle")
