"""skops, imported without torch.

To list the estimators that it trusts, skops has scikit-learn import each of its own packages. One is an adapter
for torch, which holds no estimator and costs seconds and hundreds of megabytes. The search skips what won't import.
"""

import sys

_ADAPTER = "sklearn.externals.array_api_compat.torch"

sys.modules.setdefault(_ADAPTER, None)  # type: ignore[arg-type]
try:
    from skops.io import dump, load
    from skops.io.exceptions import UntrustedTypesFoundException
finally:
    if sys.modules[_ADAPTER] is None:
        del sys.modules[_ADAPTER]

__all__ = ["UntrustedTypesFoundException", "dump", "load"]
