"""The quality of forecasts on real markets, and the making of the packaged base."""
