"""One slide's report.html."""
