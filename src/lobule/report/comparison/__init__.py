"""The page of a comparison."""

from lobule.report.comparison.outcome import Comparison
from lobule.report.comparison.sections import comparison_sections
from lobule.report.comparison.wording import comparison_summary, comparison_warnings

__all__ = ["Comparison", "comparison_sections", "comparison_summary", "comparison_warnings"]
