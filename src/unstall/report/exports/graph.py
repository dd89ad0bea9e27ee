"""PipeDream's graph.txt, which pipeline partitioners read."""

from __future__ import annotations

import re
from pathlib import Path

from unstall.analysis.job import Job
from unstall.analysis.layers.graph import GraphNode, layer_graph
from unstall.errors import UnstallError
from unstall.report.document import printable
from unstall.report.files import write_text


def write(job: Job, out: Path) -> list[Path]:
    nodes = next(filter(None, map(layer_graph, job.detailed)), None)
    if nodes is None:
        raise UnstallError(
            f"{job.name} holds no layer graph: record two or more steps with `unstall run --layers`, "
            "and with the model's modules outside any compiled function."
        )
    lines = [_node(number, node) for number, node in enumerate(nodes)]
    lines += [f"\t{_id(source)} -- {_id(number)}" for number, node in enumerate(nodes) for source in node.inputs]
    write_text(out, printable("\n".join(lines)))  # its readers take no blank line
    return [out]


def _id(number: int) -> str:
    return f"node{number + 1}"


def _node(number: int, node: GraphNode) -> str:
    description = re.sub(r"-{2,}", "-", " ".join(node.description.split()))
    if number and description.startswith("Input"):  # that is how readers know the source
        description = f"Layer{description}"
    sizes = [f"{nbytes:.3f}" for nbytes in node.activation_bytes or [0]]
    return (
        f"{_id(number)} -- {description} -- forward_compute_time={node.forward_ms:.3f}, "
        f"backward_compute_time={node.backward_ms:.3f}, "
        f"activation_size={sizes[0] if len(sizes) == 1 else '[' + '; '.join(sizes) + ']'}, "
        f"parameter_size={node.parameter_bytes:.3f}"
    )
