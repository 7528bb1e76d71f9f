"""Everything that the contract suite runs. To cover a new kernel, strategy or model, add it to one of these modules."""

from . import dklbn, fields, kernels, networks, streaming

CASES = kernels.CASES | dklbn.CASES | fields.CASES | networks.CASES | streaming.CASES
