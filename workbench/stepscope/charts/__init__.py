"""Every Plotly figure, for the pages and the HTML reports."""
