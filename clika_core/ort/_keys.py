"""The session config keys that do more than tune ONNX Runtime. Every other key is accepted and has no effect."""

import warnings
from collections.abc import Mapping

from clika_core.ort._errors import InvalidArgument, refuse

DATA_FOLDER = "session.model_external_initializers_file_folder_path"
SAVED_DATA_FILE = "session.optimized_model_external_initializers_file_name"
SAVED_DATA_MIN_BYTES = "session.optimized_model_external_initializers_min_size_in_bytes"
NO_CPU_FALLBACK = "session.disable_cpu_ep_fallback"
STRICT_INFERENCE = "session.strict_shape_type_inference"
VALUE_LAYOUT = "session.gqa_value_layout"
_SAVED_FORMAT = "session.save_model_format"

_ORT_FORMAT = "the .ort format is ONNX Runtime's own; use an .onnx file"
_COMPILED = "it saves code for ONNX Runtime's own providers; clika keeps its compiled code in its disk cache"
_REFUSED = {
    ("session.load_model_format", "ORT"): _ORT_FORMAT,
    (_SAVED_FORMAT, "ORT"): _ORT_FORMAT,
    ("ep.context_enable", "1"): _COMPILED,
    ("session.compile_only", "1"): _COMPILED,
}
#: These ask for records of ONNX Runtime's own workings.
_RECORDS = (
    "session.collect_node_memory_stats_to_file",
    "session.debug_layout_transformation",
    "session.enable_moe_expert_counting",
    "session.enable_moe_expert_statistics",
)


def check(entries: Mapping[str, str], saved_path: str) -> None:
    """Refuse what needs ONNX Runtime's binaries, and warn of records that will not be written."""
    for key, value in entries.items():
        if reason := _REFUSED.get((key, value)):
            refuse(f"{key}={value}", reason)
        if key in _RECORDS and value not in ("", "0"):
            warnings.warn(f"{key} has no effect: clika keeps no such record", stacklevel=4)
    if saved_path.lower().endswith(".ort") and not entries.get(_SAVED_FORMAT):
        refuse(f"optimized_model_filepath={saved_path!r}", _ORT_FORMAT)
    if (layout := entries.get(VALUE_LAYOUT, "BNSH")) not in ("BNSH", "BNHS"):
        raise InvalidArgument(f"{VALUE_LAYOUT} must be 'BNSH' or 'BNHS', not {layout!r}")
    if not (size := entries.get(SAVED_DATA_MIN_BYTES, "0")).isdecimal():
        raise InvalidArgument(f"{SAVED_DATA_MIN_BYTES} must be a number, not {size!r}")


def need_the_model(entries: Mapping[str, str]) -> bool:
    """Whether they change how the file is read, or ask something of its graph."""
    return bool(entries.get(DATA_FOLDER)) or entries.get(STRICT_INFERENCE) == "1" or entries.get(VALUE_LAYOUT) == "BNHS"
