"""From the wire to the time series. Nothing here imports Panel, HoloViews or Bokeh."""
