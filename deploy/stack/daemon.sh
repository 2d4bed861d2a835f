#!/bin/sh
# Inside its container the daemon listens off loopback, where it needs a token. The first start draws one.
set -eu
if [ ! -s "$STREAMER_CONFIG" ]; then
    (umask 077 && python -c 'import secrets; print("token =", repr(secrets.token_hex(16)))' > "$STREAMER_CONFIG")
fi
exec streamer run
