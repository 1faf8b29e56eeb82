"""The runtime's few messages. They go to stderr even if the script never sets up logging."""

import logging

log = logging.getLogger("rota_runtime")
_handler = logging.StreamHandler()
_handler.setFormatter(logging.Formatter("rota: %(message)s"))
log.addHandler(_handler)
log.setLevel(logging.INFO)
log.propagate = False
