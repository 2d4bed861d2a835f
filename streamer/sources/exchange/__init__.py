"""An exchange's public websocket feed as a source, through ccxt. It needs the extra `exchange`."""
