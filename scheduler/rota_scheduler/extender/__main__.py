"""`python -m rota_scheduler.extender`."""

import sys

import uvloop
from pydantic import ValidationError
from pydantic_settings import SettingsError

from rota_scheduler import logs
from rota_scheduler.extender.server import serve
from rota_scheduler.extender.settings import ExtenderSettings

try:
    settings = ExtenderSettings()
except (ValidationError, SettingsError) as error:
    sys.exit(f"A ROTA_* variable is wrong: {error}")
logs.configure(settings.log_level)
uvloop.run(serve(settings))
