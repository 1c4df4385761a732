"""Does the tolerance of a shrunk PaddleAPITest case hold at the line's own shapes?"""

import numpy as np

import ulpscope as us
from ulpscope._experiments.paddleapitest import parse
from ulpscope._experiments.paddleapitest.apis import translate
from ulpscope._experiments.paddleapitest.inputs import draw
from ulpscope._experiments.paddleapitest.plan import operator_of
from ulpscope._experiments.paddleapitest.sides import side_of
from ulpscope._sides.side import Inputs

DRAWS = 40
LINES = [
    "nn.functional.conv2d(T[8,16,56,56], T[32,16,3,3], T[32], 2, 1)",
    "matmul(T[16,256,128], T[16,128,256])",
    "nn.functional.linear(T[512,768], T[768,512], T[512])",
    "nn.functional.layer_norm(T[8,128,512], 512, T[512], T[512])",
    "nn.functional.gelu(T[64,128,128])",
    "nn.functional.log_softmax(T[1024,1000], axis=-1)",
    "sum(T[4096,256], axis=1)",
    "tanh(T[1024,1024])",
    "cumsum(T[4096,200], axis=1)",
    "linalg.det(T[4096,6,6])",
]

if __name__ == "__main__":
    print(f"| Line, in float32 | rtol, atol | Failures in {DRAWS} full-size draws |\n|---|---|---|")
    for short in LINES:
        line = "paddle." + short.replace("T[", "Tensor([").replace("]", '],"float32")')
        (case,) = us.diagnose_cases(line, progress=False)
        plan, arguments = translate(parse(line), {})
        op = operator_of(plan, arguments, None)
        sides = [side_of(name, "cpu", plan, arguments, op) for name in ("paddle", "torch")]
        failures = 0
        for seed in range(DRAWS):
            inputs = Inputs.of(draw(arguments, np.random.default_rng([7, seed])))
            failures += not us.compare(*(side.run(inputs).value for side in sides), case.tolerance)
        limit = f"{case.tolerance.rtol}, {case.tolerance.atol}" + " (not valid)" * case.shortened
        print(f"| `{short}` | {limit} | {failures} |", flush=True)
