"""The types in which weights are exported."""

from trainer.settings import values as v

FLOAT_TYPES = ("f32", "f16", "bf16")
# Those of llama-quantize that need no importance matrix, with their usual bits for a weight.
LLAMA_CPP_TYPES = {
    "q6_k": 6.6,
    "q5_k_m": 5.7,
    "q5_k_s": 5.6,
    "q5_1": 6.0,
    "q5_0": 5.6,
    "q4_k_m": 4.9,
    "q4_k_s": 4.7,
    "q4_1": 5.1,
    "iq4_nl": 4.7,
    "iq4_xs": 4.5,
    "q3_k_l": 4.3,
    "q3_k_m": 4.0,
    "q3_k_s": 3.7,
    "q2_k": 3.2,
}
WEIGHT_TYPES = (*FLOAT_TYPES, "q8_0", "q4_0", *LLAMA_CPP_TYPES)
ADAPTER_TYPES = ("f16", "f32")
QUANTIZE = v.Parser("TYPE", v.choice(*WEIGHT_TYPES).parse, options=WEIGHT_TYPES)
QUANTIZE_TYPES = (
    "f32, f16, bf16, q8_0 or q4_0; with llama-quantize also q4_k_m, q5_k_m, q6_k and more."
)
