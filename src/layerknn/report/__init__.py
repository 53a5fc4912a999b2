"""Shows the evidence: previews of samples, the HTML report, notebook displays and figures."""

from layerknn.report.figures import plot_neighbors, plot_trace

__all__ = ["plot_neighbors", "plot_trace"]
