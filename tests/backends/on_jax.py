"""Calls tfpipe's public functions on JAX, and also lowers every step that they run for a TPU.

Usage: on_jax.py '[[FUNCTION, ARGUMENTS, KEYWORDS], ...]'.  Prints what each call did, as JSON.
"""

import json
import re
import sys

import jax

import tfpipe
from tfpipe.backends.jax.programs import Program

# isort: split
import own_models  # noqa: F401  As a notebook would, before the seed is set.

COLLECTIVE = r'"stablehlo\.(all_gather|reduce_scatter|all_reduce)".*? : \(tensor<([^>]*)>'


def main():
    lowered, compiled, trace = [], [], Program.trace

    def trace_and_lower(program, *arguments):
        jitted, constants = trace(program, *arguments)
        exported = jax.export.export(jitted, platforms=["tpu"])(constants, *arguments)
        found = re.findall(COLLECTIVE, exported.mlir_module(), re.DOTALL)
        lowered.append(sorted({f"{name} {kind.split('x')[-1]}" for name, kind in found}))
        return jitted, constants

    Program.trace = trace_and_lower
    jax.monitoring.register_event_listener(lambda event, **_: compiled.append("misses" in event))
    report = []
    for name, arguments, keywords in json.loads(sys.argv[1]):
        if name == "Predictor":
            result = tfpipe.Predictor(arguments[0], **keywords)(arguments[1])
        else:
            result = getattr(tfpipe, name)(*arguments, **keywords)
        result = result.to_dict("list") if name in ("predict", "Predictor") else result
        report.append({"result": result, "lowered": [*lowered], "compiled": sum(compiled)})
        lowered.clear()
        compiled.clear()
    print(json.dumps(report))


if __name__ == "__main__":
    main()
