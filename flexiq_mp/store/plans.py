"""A node's plan as JSON."""

from __future__ import annotations

import functools
import json
from dataclasses import asdict

from flexiq_mp.options import TaskOptions
from flexiq_mp.records import NodeKind, NodePlan


@functools.lru_cache(64)
def plan_to_json(plan: NodePlan) -> str:
    return json.dumps({**plan._asdict(), "options": asdict(plan.options)})


@functools.lru_cache(4096)
def plan_from_json(text: str) -> NodePlan:
    fields = json.loads(text)
    return NodePlan(
        fields["name"],
        NodeKind(fields["kind"]),
        TaskOptions(**fields["options"]),
        tuple(fields["after"]),
        fields["condition"],
        tuple(fields["inputs"]),
        fields["max_children"],
    )
