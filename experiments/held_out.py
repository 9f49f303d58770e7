"""Copies the half of a JSON Lines file's rows on which `auto`'s rule for chat models was not developed."""

import hashlib
import json
import sys

for line in sys.stdin.buffer:
    if hashlib.sha256(str(json.loads(line)["id"]).encode()).digest()[-1] % 2:
        sys.stdout.buffer.write(line)
