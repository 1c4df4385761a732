"""A side that fails in another way for each size of input."""


def moody(x):
    import ctypes
    import os
    import sys
    import time

    print("noise on stdout")
    os.write(1, b'{"status": "ok"}\n')
    if x.size == 2:
        raise ValueError("two")
    if x.size == 3:
        ctypes.string_at(0)
    if x.size == 4:
        time.sleep(1000)
    if x.size == 5:
        raise NotImplementedError("no kernel")
    if x.size == 6:
        print("RuntimeError: last words", file=sys.stderr, flush=True)
        os._exit(7)
    if x.size == 7:
        sys.exit(input())
    return x.sum()
