"""Every name of vLLM's that Dovetail lacks: its flags, their short forms, and its variables.

The flags include those that vLLM has removed, since people keep their old command lines.
"""

from dovetail_engine.from_vllm.by_value import BY_VALUE, renamed
from dovetail_engine.from_vllm.not_needed import NOT_NEEDED
from dovetail_engine.from_vllm.refused import REFUSED
from dovetail_engine.from_vllm.values import as_switch
from dovetail_engine.from_vllm.verdicts import Flag, NotNeeded

FLAGS: dict[str, Flag] = BY_VALUE | NOT_NEEDED | REFUSED
"""By name, with underscores."""

SHORT_FLAGS = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-dpl": "data_parallel_size_local",
    "-dpn": "data_parallel_rank",
    "-dpr": "data_parallel_start_rank",
    "-dpa": "data_parallel_address",
    "-dpp": "data_parallel_rpc_port",
    "-dpb": "data_parallel_backend",
    "-dph": "data_parallel_hybrid_lb",
    "-dpe": "data_parallel_external_lb",
    "-dpm": "data_parallel_multi_port_external_lb",
    "-dcp": "decode_context_parallel_size",
    "-pcp": "prefill_context_parallel_size",
    "-ep": "enable_expert_parallel",
    "-n": "nnodes",
    "-r": "node_rank",
    "-asc": "api_server_count",
    "-q": "quantization",
    "-sc": "speculative_config",
    "-cc": "compilation_config",
    "-ac": "attention_config",
    "-dc": "diffusion_config",
    "-O": "optimization_level",
}

VARIABLE_PREFIX = "VLLM_"
VARIABLES = {
    "VLLM_API_KEY": Flag(renamed("api_key")),
    "VLLM_BATCH_INVARIANT": Flag(renamed("batch_invariant", as_switch)),
}
_OTHER_VARIABLE = Flag(lambda value, all_values: NotNeeded("Dovetail reads no such variable."))


def find_flag(name: str) -> Flag | None:
    if name.startswith(VARIABLE_PREFIX):
        return VARIABLES.get(name, _OTHER_VARIABLE)
    return FLAGS.get(name)
