"""Python values as JSON, so that state read by Megatron and by Shardbook can be compared."""

import argparse
import enum
import hashlib
import io
import pathlib

import numpy as np
import torch


def tagged(x):
    """JSON form of a Python value; anything JSON lacks becomes {"$type": ...}."""

    def blob(raw):
        return {"nbytes": len(raw), "sha256": hashlib.sha256(raw).hexdigest()}

    if isinstance(x, enum.Enum):
        cls = type(x)
        return {"$type": "enum", "class": f"{cls.__module__}.{cls.__name__}", "name": x.name, "value": x.value}
    if x is None or isinstance(x, (bool, int, float, str)):
        return x
    if isinstance(x, argparse.Namespace):
        return {"$type": "Namespace", "fields": tagged(vars(x))}
    if isinstance(x, dict):
        if all(isinstance(k, str) for k in x):
            return {k: tagged(v) for k, v in x.items()}
        return {"$type": "dict", "items": [[tagged(k), tagged(v)] for k, v in x.items()]}
    if isinstance(x, list):
        return [tagged(v) for v in x]
    if isinstance(x, tuple):
        if len(x) > 64 and all(isinstance(v, int) for v in x):
            return {"$type": "long_int_tuple", "len": len(x), "sum": sum(x), "head": list(x[:4])}
        return {"$type": "tuple", "items": [tagged(v) for v in x]}
    if isinstance(x, torch.dtype):
        return {"$type": "dtype", "name": str(x)}
    if isinstance(x, torch.Tensor):
        raw = x.detach().contiguous().reshape(-1).view(torch.uint8).numpy().tobytes() if x.numel() else b""
        out = {"$type": "tensor", "dtype": str(x.dtype), "shape": list(x.shape), **blob(raw)}
        return {**out, "values": x.tolist()} if x.numel() <= 8 else out
    if isinstance(x, np.ndarray):
        return {"$type": "ndarray", "dtype": str(x.dtype), "shape": list(x.shape), **blob(x.tobytes())}
    if isinstance(x, io.BytesIO):
        return {"$type": "BytesIO", **blob(x.getvalue())}
    if isinstance(x, bytes):
        return {"$type": "bytes", **blob(x)}
    if isinstance(x, pathlib.PurePath):
        return {"$type": "path", "value": str(x)}
    return {"$type": "object", "class": f"{type(x).__module__}.{type(x).__name__}"}
