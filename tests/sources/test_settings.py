"""Kafka settings that are refused or translated before anything connects."""

import base64

import pytest

from streamer.errors import StreamerError
from streamer.settings.sources import FeedSettings
from streamer.sources.kafka import librdkafka_setup, topics
from streamer.sources.kafka.source import KafkaSource


def settings_of(**more):
    return FeedSettings(**{"brokers": "127.0.0.1:1", "topic": "books"} | more)


def test_the_default_client_is_librdkafka():
    assert settings_of().client == "librdkafka"


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"kafka": ["max_poll_records=9"]}, "only kafka-python has .* --client kafka-python"),
        ({"kafka": ["log_level=3"], "client": "kafka-python"}, "only librdkafka has .* log_level"),
        ({"kafka": ["producer.debug=all"], "client": "kafka-python"}, "--client librdkafka"),
        ({"kafka": ["lingr_ms=1"]}, "librdkafka has no setting lingr_ms"),
        ({"kafka": ["linger_ms=soon"], "client": "kafka-python"}, "linger_ms takes a value such"),
        ({"kafka": ["consumer.enable_auto_commit=true"]}, "the daemon's own to set"),
        ({"kafka": ["request.required.acks=0"]}, "acks=0"),
        ({"kafka": ["sasl_oauth_token_provider=json:absent"]}, "takes MODULE:FUNCTION"),
        ({"topic": "*"}, "takes in the output topic"),
        ({"output_topic": "out-*"}, "one topic, given by its name"),
        ({"topic": "a,b", "trade_topic": "trades"}, "one for each topic"),
        ({"topic": "a,b", "trade_topic": "trades,trades"}, "one for each topic"),
        ({"topic": "book-*", "trade_topic": "trades"}, "the same wildcards"),
        ({"topic": "md-*", "trade_topic": "md-trades-*"}, "takes in the trade topic"),
    ],
)
def test_a_wrong_setting_is_refused_with_its_cause(given, cause):
    with pytest.raises(StreamerError, match=cause):
        KafkaSource(settings_of(**given))


def test_trade_topics_pair_with_book_topics_by_place_and_wildcard():
    settings = settings_of(topic="l2,book-*.?", trade_topic="prints,trades-*_?")
    names = ("l2", "book-KRAKEN-BTC.1", "book-KRAKEN-BTCx1")
    paired = [topics.trade_topic_of(name, settings) for name in names]
    assert paired == ["prints", "trades-KRAKEN-BTC_1", None]


@pytest.mark.slow
def test_msk_iam_gives_librdkafka_a_signed_token(monkeypatch, tmp_path):
    """Signing takes no network. No MSK cluster is asked whether it accepts the token."""
    variables = {"ACCESS_KEY_ID": "desk", "SECRET_ACCESS_KEY": "x", "DEFAULT_REGION": "eu-west-1"}
    variables |= {"EC2_METADATA_DISABLED": "true", "CONFIG_FILE": str(tmp_path / "none")}
    for name, value in variables.items():
        monkeypatch.setenv(f"AWS_{name}", value)
    settings = settings_of(kafka=["security_protocol=SASL_SSL", "sasl_mechanism=AWS_MSK_IAM"])
    config = librdkafka_setup.translated(settings, "consumer")
    token, _ = config["oauth_cb"]("")
    assert config["sasl.mechanism"] == "OAUTHBEARER"
    assert b"Credential=desk%2F" in base64.urlsafe_b64decode(token + "==")
