"""Makes coremltools convert what torch.export produces, and get PyTorch's result.

program = coreml_patches.prepare(torch.export.export(module, inputs))
with coreml_patches.applied():
    model = ct.convert(program, minimum_deployment_target=ct.target.iOS18)
"""

from coreml_patches import versions  # noqa: F401  (refuses another coremltools before its private names are imported)

# isort: split
from coreml_patches.dispatch import check_supported, lower_node
from coreml_patches.errors import Inexpressible, UnsupportedOps
from coreml_patches.patching import applied
from coreml_patches.preparing import prepare
from coreml_patches.registry import lowers

# isort: split
from coreml_patches.half import scaled_norms  # noqa: F401  (records its lowerings, through the names above)

__all__ = ["Inexpressible", "UnsupportedOps", "applied", "check_supported", "lower_node", "lowers", "prepare"]
