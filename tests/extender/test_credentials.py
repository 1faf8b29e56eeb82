from datetime import UTC, datetime, timedelta

import pytest

from rota_scheduler.extender.credentials import Credentials

NOW = datetime(2027, 1, 1, tzinfo=UTC)
ISSUED = Credentials.issue(NOW)


def test_credentials_survive_the_secret_and_stay_out_of_logs():
    assert Credentials.from_data(ISSUED.to_data()) == ISSUED
    assert ISSUED.token.decode() not in repr(ISSUED)


def test_credentials_are_renewed_a_month_before_they_end():
    assert not ISSUED.due(NOW + timedelta(days=59))
    assert ISSUED.due(NOW + timedelta(days=61))


@pytest.mark.parametrize(
    "damage",
    [{"token": ""}, {"tls.crt": "eA=="}, {"tls.key": Credentials.issue(NOW).to_data()["tls.key"]}],
    ids=["token", "certificate", "key"],
)
def test_a_damaged_secret_counts_as_empty(damage):
    assert Credentials.from_data(ISSUED.to_data() | damage) is None
