"""The JSON of earlier releases' runs, exports and token caches."""

import re
from typing import Any

STORED_FORMS = {"text": "next_token", "pairs": "dpo", "prompts": "grpo"}
"""A token cache's key names each form of data after its first objective."""


def upgrade_run_record(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 has no config or checksum, and version 2 neither the form of data nor the code."""
    objective = re.search(r"^  objective: (\w+)$", content.get("config") or "", re.MULTILINE)
    forms = {stored: form for form, stored in STORED_FORMS.items()}
    return {"data_form": forms.get(objective[1], "text") if objective else "text"} | content


def lacks_checksum(run_record: dict[str, Any]) -> bool:
    return not run_record.keys() & {"config", "crc32"}


def unmarked_role(run_config: str | None) -> str | None:
    """Why a run of version 1 must keep its best checkpoint."""
    return None if run_config else "It may be the base of adapters from a release that didn't mark their base."


def upgrade_export_details(content: Any) -> dict[str, Any]:
    return {"packing": "legacy", **content}


def earlier_readings(stored: Any) -> list[Any]:
    """A run may have begun before a float checkpoint with ternary values loaded as ternary."""
    return [stored, *filter(None, [stored.as_floats])]
