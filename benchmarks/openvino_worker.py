"""Runs OpenVINO GenAI for `benchmarks.endpoints`, in OpenVINO's own Python environment.

    python openvino_worker.py MODEL.gguf THREADS

Each line of the input is a JSON list of prompts and a number of tokens. The reply is a line with
the seconds that generating took.
"""

import json
import sys
import time

import numpy
import openvino
import openvino_genai


def main():
    # Everything else keeps OpenVINO's defaults. They round the KV cache to 8 bits, and the
    # activations to bfloat16 where the CPU has it.
    pipeline = openvino_genai.LLMPipeline(
        sys.argv[1], "CPU", INFERENCE_NUM_THREADS=int(sys.argv[2])
    )
    print("ready", flush=True)
    for line in sys.stdin:
        prompts, tokens = json.loads(line)
        config = openvino_genai.GenerationConfig(max_new_tokens=tokens, ignore_eos=True)
        input_ids = numpy.array(prompts, dtype=numpy.int64)
        mask = numpy.ones_like(input_ids)
        inputs = openvino_genai.TokenizedInputs(openvino.Tensor(input_ids), openvino.Tensor(mask))
        began = time.perf_counter()
        result = pipeline.generate(inputs, config)
        seconds = time.perf_counter() - began
        assert [len(output) for output in result.tokens] == [tokens] * len(prompts)
        print("seconds", seconds, flush=True)


if __name__ == "__main__":
    main()
