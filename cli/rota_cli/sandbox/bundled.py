"""Where the chart, the CRDs and the examples are: inside the package in a wheel, at the top of a checkout."""

from pathlib import Path

_PACKAGE = Path(__file__).resolve().parents[1]
_ROOT = _PACKAGE.parents[1] if _PACKAGE.parent.name == "cli" else _PACKAGE / "bundled"

CHART = _ROOT / "helm" / "rota"
EXAMPLES = _ROOT / "examples"
