"""Charts: declared once, drawn in Bokeh for the page and in HoloViews for notebooks."""
